# MOVED
# ruff: noqa
from rlx.launch.creation import (
    claim,
    create_run,
    folders_to_make,
    new_record,
    refuse_if_taken,
    save_env_factory,
)
from rlx.runs.history import library_versions
