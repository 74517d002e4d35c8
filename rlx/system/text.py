# MOVED
# ruff: noqa
from rlx.system.files import decode_text as decode
