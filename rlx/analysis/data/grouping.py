# MOVED
# ruff: noqa
from rlx.analysis.grouping import group_runs
