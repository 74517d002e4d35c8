# MOVED
# ruff: noqa
from rlx.system.user_code import digest, entry_point_module, source_digests
