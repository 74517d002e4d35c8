# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry CartPoleNoVel-v1.
n_envs: 8
total_timesteps: 100_000
normalize:
  obs: true
  reward: true
algo:
  n_steps: 32
  batch_size: 256
  gae_lambda: 0.8
  gamma: 0.98
  n_epochs: 20
  learning_rate: lin_0.001
  clip_range: lin_0.2
  policy_kwargs:
    ortho_init: false
    activation_fn: ReLU
    lstm_hidden_size: 64
    enable_critic_lstm: true
    net_arch: '${oc.create:{pi: [64], vf: [64]}}' # built late, so that any value can replace it
