# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry CartPole-v1.
n_envs: 2
total_timesteps: 100_000
algo:
  n_steps: 512
  batch_size: 512
  cg_damping: 0.001
  gae_lambda: 0.98
  n_critic_updates: 20
