# MOVED
# ruff: noqa
from rlx.envs.adaptation import ActionAdapter, choice_counts, mixed_width as width
