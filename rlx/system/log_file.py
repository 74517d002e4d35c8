# MOVED
# ruff: noqa
from rlx.system.console import log_to_file as logging_to
