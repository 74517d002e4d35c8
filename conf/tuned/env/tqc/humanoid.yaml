# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Humanoid-v4.
total_timesteps: 2_000_000
