# MOVED
# ruff: noqa
from rlx.training.metrics import TensorBoardLogger
