# @package _global_
# A step costs a gradient step here, so save and evaluate sooner.
# The noise is from RL Baselines3 Zoo 2.9.2 (MIT licence), entry default.
algo:
  action_noise: normal
checkpoint:
  every: 25_000
eval:
  every: 25_000
