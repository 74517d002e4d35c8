# MOVED
# ruff: noqa
from rlx.envs.families import family_module, make_renderer, make_vector_env
