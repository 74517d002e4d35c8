# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Pendulum-v1.
n_envs: 2
total_timesteps: 100_000
algo:
  n_steps: 1024
  gamma: 0.9
  n_critic_updates: 15
  use_sde: true
  sde_sample_freq: 4
