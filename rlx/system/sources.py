# MOVED
# ruff: noqa
from rlx.system.user_code import (
    code_objects as code_of,
    edited_sources,
    is_installed,
    is_library,
    source_checksums,
    user_classes as users_classes,
    user_modules as users_modules,
)
