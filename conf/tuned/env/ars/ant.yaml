# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Ant-v4.
total_timesteps: 75_000_000
algo:
  learning_rate: 0.015
  delta_std: 0.025
  n_delta: 60
  n_top: 20
  alive_bonus_offset: -1
