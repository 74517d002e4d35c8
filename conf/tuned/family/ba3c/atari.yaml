# @package _global_
# The 128 hidden units of Distributed BA3C (arXiv 1801.02852).
total_timesteps: 10_000_000
algo:
  policy_kwargs:
    features_extractor_kwargs:
      features_dim: 128
