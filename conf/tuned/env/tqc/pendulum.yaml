# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Pendulum-v1.
total_timesteps: 20_000
algo:
  learning_rate: 0.001
