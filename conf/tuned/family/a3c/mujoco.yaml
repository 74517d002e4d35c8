# @package _global_
# As for A2C in RL Baselines3 Zoo 2.9.2 (MIT licence), entry Ant-v4.
normalize:
  obs: true
  reward: true
