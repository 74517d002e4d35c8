# MOVED
# ruff: noqa
from rlx.runs.logs import log_name
