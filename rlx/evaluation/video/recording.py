# MOVED
# ruff: noqa
from rlx.evaluation.recording import record_episode
