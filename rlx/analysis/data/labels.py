# MOVED
# ruff: noqa
from rlx.analysis.grouping import ALGO, experiment_labels
