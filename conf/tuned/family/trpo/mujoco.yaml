# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Ant-v4.
n_envs: 2
normalize:
  obs: true
  reward: true
algo:
  n_steps: 1024
  cg_max_steps: 25
  n_critic_updates: 20
