# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Ant-v4.
algo:
  learning_starts: 10_000
