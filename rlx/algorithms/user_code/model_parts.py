# MOVED
# ruff: noqa
from rlx.algorithms.sb3.namespaces import (
    Kind,
    Namespace,
    is_foreign_function,
    is_sb3s,
    namespaces,
    running_state,
    trained_tensors,
)
