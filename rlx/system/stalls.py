# MOVED
# ruff: noqa
from rlx.system.clock import StallWatch, warn_of_stalls as warning_of_stalls
