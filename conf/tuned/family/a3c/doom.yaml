# @package _global_
# The network and most values of Arthur Juliani's A3C-Doom (awjuliani/DeepRL-Agents).
n_envs: 2
total_timesteps: 60_000
normalize:
  # The room hardly changes. Left in, it saturates the LSTM before the monster is noticed.
  obs: true
algo:
  lstm: true
  learning_rate: 1.0e-4
  n_steps: 30
  ent_coef: 0.01
  vf_coef: 0.25
  max_grad_norm: 1.33 # 40 for losses that are summed over 30 steps; SB3 averages them
  policy_kwargs:
    features_extractor_class: rlx.agents.networks.SmallCNN
    normalize_images: false
    lstm_hidden_size: 256
    shared_lstm: true
    enable_critic_lstm: false
    net_arch: ${oc.create:[]}
    optimizer_class: Adam
