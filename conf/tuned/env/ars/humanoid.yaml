# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Humanoid-v4.
total_timesteps: 250_000_000
algo:
  delta_std: 0.0075
  n_delta: 256
  n_top: 256
  alive_bonus_offset: -5
