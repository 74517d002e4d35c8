# MOVED
# ruff: noqa
from rlx.monitor.lines import Header
