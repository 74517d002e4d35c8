# MOVED
# ruff: noqa
from rlx.envs.adaptation import (
    LeafPath as Path,
    is_text,
    leaves,
    path_name as name_of,
    build_nested as nested,
    value_at as pick,
)
