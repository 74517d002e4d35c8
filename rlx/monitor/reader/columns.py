# MOVED
# ruff: noqa
from rlx.monitor.columns import as_numbers, cell_number, join_extras
