# MOVED
# ruff: noqa
from rlx.system.resources import (
    CORES_VARIABLE,
    OWN_SPINNING_VARIABLE,
    SLOT_VARIABLE,
    available_cores,
    cores_are_busy,
    short_spin_variables as brief_spinning,
    core_share_variables as cores_for_children,
)
