# MOVED
# ruff: noqa
from rlx.runs.logs import Point, event_files, merged, read_events, read_points
