# MOVED
# ruff: noqa
from rlx.runs.checkpoints import last_row_of, read_segments, write_segment
