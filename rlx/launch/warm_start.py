# MOVED
# ruff: noqa
from rlx.policies.warm_start import check_init, with_init_normalizer
