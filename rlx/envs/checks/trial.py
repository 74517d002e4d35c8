# MOVED
# ruff: noqa
from rlx.envs.trial import Trial, random_action
