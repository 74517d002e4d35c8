# MOVED
# ruff: noqa
from rlx.algorithms.policy import space_mismatches as space_misfits
from rlx.policies.saved_model import SavedModel
