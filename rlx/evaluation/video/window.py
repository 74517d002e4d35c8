# MOVED
# ruff: noqa
from rlx.evaluation.video_output import open_display
