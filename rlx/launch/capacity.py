# MOVED
# ruff: noqa
from rlx.launch.node import check_capacity
