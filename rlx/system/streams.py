# MOVED
# ruff: noqa
from rlx.system.console import open_closed_streams, ignore_broken_pipes as outlive_readers
