# MOVED
# ruff: noqa
from rlx.algorithms.resources import best_threads, torch_threads, use_threads
