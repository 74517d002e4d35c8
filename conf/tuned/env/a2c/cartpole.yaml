# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry CartPole-v1.
n_envs: 8
total_timesteps: 500_000
