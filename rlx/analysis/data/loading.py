# MOVED
# ruff: noqa
from rlx.analysis.loading import LoadedRun, by_lineage as independent, load_runs, read_runs
