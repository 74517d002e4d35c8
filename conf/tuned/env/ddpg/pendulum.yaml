# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Pendulum-v1.
total_timesteps: 20_000
algo:
  gamma: 0.98
  buffer_size: 200_000
  learning_starts: 10_000
