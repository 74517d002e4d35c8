# MOVED
# ruff: noqa
from rlx.envs.state import add_to_checksum
