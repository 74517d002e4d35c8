# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry default.
algo:
  policy: LinearPolicy
  n_delta: 2
  delta_std: 0.02
