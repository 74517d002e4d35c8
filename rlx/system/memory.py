# MOVED
# ruff: noqa
from rlx.system.resources import memory_limit, require_memory
