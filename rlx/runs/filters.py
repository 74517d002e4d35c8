# MOVED
# ruff: noqa
from rlx.runs.discovery import Filter, keys_ending, resolve_key, searchable, select
