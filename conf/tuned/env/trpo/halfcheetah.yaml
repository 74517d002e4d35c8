# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry HalfCheetah-v4.
algo:
  target_kl: 0.04
