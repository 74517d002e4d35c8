# MOVED
# ruff: noqa
from rlx.system.resources import keep_freed_memory
