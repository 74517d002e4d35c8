# MOVED
# ruff: noqa
from rlx.envs.seeding import seeded_global_rng
