# MOVED
# ruff: noqa
from rlx.config.recipes import shipped_table, shipped_values, tuned_ids
