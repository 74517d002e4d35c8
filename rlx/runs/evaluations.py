# MOVED
# ruff: noqa
from rlx.runs.logs import Evaluation, append_evaluation, best_of, read_evaluations
