# MOVED
# ruff: noqa
from rlx.evaluation.recording import VideoQueue
