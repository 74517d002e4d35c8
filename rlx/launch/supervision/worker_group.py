# MOVED
# ruff: noqa
from rlx.launch.supervisor import follow_main_node as follow_leader
from rlx.runs.ranks import PEER_LOST
