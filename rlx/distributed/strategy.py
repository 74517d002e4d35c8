# MOVED
# ruff: noqa
from rlx.distributed.gradients import KL_MARGIN
from rlx.distributed.group import NO_TIMEOUT, PeerLost, PeerWaits, ProcessGroup as Strategy
