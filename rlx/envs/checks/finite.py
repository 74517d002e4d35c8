# MOVED
# ruff: noqa
from rlx.envs.vector.base import check_finite, check_step
