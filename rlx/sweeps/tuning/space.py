# MOVED
# ruff: noqa
from rlx.sweeps.search_space import distribution, space_overrides as space_words
