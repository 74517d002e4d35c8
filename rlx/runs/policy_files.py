# MOVED
# ruff: noqa
from rlx.policies.files import PolicyFiles, find_init
