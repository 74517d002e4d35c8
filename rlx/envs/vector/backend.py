# MOVED
# ruff: noqa
from rlx.envs.vector.pool import Backend
