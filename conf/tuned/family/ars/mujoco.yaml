# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry HalfCheetah-v4.
total_timesteps: 12_500_000
algo:
  delta_std: 0.03
  n_delta: 32
  n_top: 4
normalize:
  obs: true
