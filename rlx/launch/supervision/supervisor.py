# MOVED
# ruff: noqa
from rlx.launch.supervisor import Supervisor
