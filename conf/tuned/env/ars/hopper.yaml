# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Hopper-v4.
total_timesteps: 7_000_000
algo:
  learning_rate: 0.01
  delta_std: 0.025
  n_delta: 8
  alive_bonus_offset: -1
