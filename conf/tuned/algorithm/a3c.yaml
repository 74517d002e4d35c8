# @package _global_
# The server applies every gradient as it arrives.
gradients_per_update: 1
n_envs: 8
