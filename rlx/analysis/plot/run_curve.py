# MOVED
# ruff: noqa
from rlx.analysis.plot.command import save_run_curve
