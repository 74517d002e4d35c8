# MOVED
# ruff: noqa
from rlx.trackers.mirror import mirror_in_background as mirroring
