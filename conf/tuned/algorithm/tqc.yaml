# @package _global_
# A step costs a gradient step here, so save and evaluate sooner.
checkpoint:
  every: 25_000
eval:
  every: 25_000
