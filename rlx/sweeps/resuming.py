# MOVED
# ruff: noqa
from rlx.sweeps.grid import resume_sweep
