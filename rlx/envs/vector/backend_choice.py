# MOVED
# ruff: noqa
from rlx.envs.quick_check import choose_backend
