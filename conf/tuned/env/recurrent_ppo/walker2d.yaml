# @package _global_
# From RL Baselines3 Zoo 2.9.2 (MIT licence), entry Walker2d-v4.
algo:
  batch_size: 32
  n_steps: 512
  learning_rate: 5.05041e-05
  ent_coef: 0.000585045
  clip_range: 0.1
  n_epochs: 20
  max_grad_norm: 1
  vf_coef: 0.871923
