# MOVED
# ruff: noqa
from rlx.envs.adaptation import RECIPE_ATTRIBUTE, Adaptation, Adapted, adapt
