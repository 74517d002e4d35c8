# MOVED
# ruff: noqa
from rlx.config.schema import (
    TENSORBOARD,
    TRACKERS,
    MlflowConfig,
    TrackerConfig,
    TrackerEntry,
    WandbConfig,
    chosen_trackers,
)
