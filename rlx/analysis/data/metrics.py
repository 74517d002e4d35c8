# MOVED
# ruff: noqa
from rlx.analysis.dataframes import read_metrics
