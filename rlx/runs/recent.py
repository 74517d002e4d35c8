# MOVED
# ruff: noqa
from rlx.runs.logs import WINDOW, Recent, Result, pooled, read_recent, succeeded
