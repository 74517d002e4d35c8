# MOVED
# ruff: noqa
from rlx.envs.seeding import evaluation_seed, training_seed
