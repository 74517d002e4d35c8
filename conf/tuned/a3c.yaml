# docs/recipes.md has the format. RL Baselines3 Zoo 2.9.2 is under the MIT licence.

always:
  gradients_per_update: 1 # the server applies every gradient as it arrives
  n_envs: 8

# Most tasks have larger returns than Atari. The value function learns those in time only with
# scaled rewards and longer rollouts.
default:
  normalize: {reward: true}
  algo: {n_steps: 16, ent_coef: 0.01}

CartPole-v1, Acrobot-v1:
  tuned_by: rlx
  normalize: {obs: true, reward: true}
  algo: {n_steps: 16, ent_coef: 0.01}

atari:
  tuned_by: RL Zoo 2.9.2, A2C's entry atari
  total_timesteps: 10_000_000
  algo:
    ent_coef: 0.01
    vf_coef: 0.25
    policy_kwargs: {optimizer_class: RMSpropTFLike, optimizer_kwargs: {eps: 1.0e-05}}

mujoco:
  tuned_by: RL Zoo 2.9.2, A2C's entry Ant-v4
  normalize: {obs: true, reward: true}

doom:
  tuned_by: Arthur Juliani's A3C-Doom (awjuliani/DeepRL-Agents)
  total_timesteps: 60_000
  n_envs: 2
  # Normalising removes the static room, which would saturate the LSTM before it sees the monster.
  normalize: {obs: true}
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
      net_arch: []
      optimizer_class: Adam
