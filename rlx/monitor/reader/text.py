# MOVED
# ruff: noqa
from rlx.monitor.lines import UnreadableLog
from rlx.monitor.reader import read_text
