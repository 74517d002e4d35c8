# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry CartPole-v1.
total_timesteps: 50_000
algo:
  delta_std: 0.05
