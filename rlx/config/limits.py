# MOVED
# ruff: noqa
from rlx.config.rules import MOST_JOBS
