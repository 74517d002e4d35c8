# MOVED
# ruff: noqa
from rlx.algorithms.resources import check_buffers, refusing_huge_networks
