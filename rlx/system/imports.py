# MOVED
# ruff: noqa
from rlx.system.user_code import (
    import_module,
    import_object,
    add_to_module_path as look_for_modules_in,
)
