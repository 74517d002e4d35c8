# MOVED
# ruff: noqa
from rlx.envs.families.gym import Factory, factory_name, pickle_factory, registered_in_main
