# MOVED
# ruff: noqa
from rlx.distributed.group import TorchProcessGroup as AllReduce
