# @package _global_
# A2C's values from RL Baselines3 Zoo 2.9.2 (MIT licence), entry atari.
total_timesteps: 10_000_000
algo:
  ent_coef: 0.01
  vf_coef: 0.25
  policy_kwargs:
    optimizer_class: RMSpropTFLike
    optimizer_kwargs:
      eps: 1.0e-05
