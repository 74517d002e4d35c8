# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Walker2d-v4.
total_timesteps: 75_000_000
algo:
  learning_rate: 0.03
  delta_std: 0.025
  n_delta: 40
  n_top: 30
  alive_bonus_offset: -1
