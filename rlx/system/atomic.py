# MOVED
# ruff: noqa
from rlx.system.files import (
    PARTIAL_PREFIX,
    AppendOnlyFile,
    partial_path,
    atomic_write as replacing,
    sync_to_disk as sync,
)
