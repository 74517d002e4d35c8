# MOVED
# ruff: noqa
from rlx.config.environments import env_keys, is_id, is_users_own, is_well_known, suite_of
