# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Hopper-v4.
algo:
  top_quantiles_to_drop_per_net: 5
