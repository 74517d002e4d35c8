# MOVED
# ruff: noqa
from rlx.envs.journal import MAX_CALLS as MOST_CALLS
