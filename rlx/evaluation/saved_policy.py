# MOVED
# ruff: noqa
from rlx.policies.loading import CHECKPOINT_HELP as WHICH_HELP
from rlx.policies.loading import CheckpointChoice as Which
from rlx.policies.loading import SavedPolicy
