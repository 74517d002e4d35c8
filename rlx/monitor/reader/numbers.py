# MOVED
# ruff: noqa
from rlx.monitor.lines import decimal_marks, is_ambiguous, parse_number
