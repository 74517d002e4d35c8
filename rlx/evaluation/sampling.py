# MOVED
# ruff: noqa
from rlx.evaluation.scoring import score_sampling_too
