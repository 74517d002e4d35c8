# MOVED
# ruff: noqa
from rlx.evaluation.video_output import FORMATS, encode
