# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry CartPole-v1.
total_timesteps: 50_000
algo:
  learning_rate: 0.0023
  batch_size: 64
  buffer_size: 100_000
  learning_starts: 1000
  target_update_interval: 10
  train_freq: 256
  gradient_steps: 128
  exploration_fraction: 0.16
  exploration_final_eps: 0.04
  policy_kwargs:
    net_arch: ${oc.create:[256, 256]} # built late, so that any value can replace it
    n_quantiles: 10
