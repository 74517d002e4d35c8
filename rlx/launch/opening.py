# MOVED
# ruff: noqa
from rlx.launch.checks import with_subclass_values
