# @package _global_
# The optimiser and the 32 samples a worker of Distributed BA3C (arXiv 1801.02852).
n_envs: 8
algo:
  n_steps: 4
  learning_rate: 0.001
  ent_coef: 0.01
  policy_kwargs:
    optimizer_class: Adam
    optimizer_kwargs:
      betas: [0.8, 0.75]
      eps: 1.0e-08
