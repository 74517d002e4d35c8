# MOVED
# ruff: noqa
from rlx.runs.sweep import FreshRun, Score, SearchRecord, Trial
