# MOVED
# ruff: noqa
from rlx.monitor.reader import Section, read_monitor
