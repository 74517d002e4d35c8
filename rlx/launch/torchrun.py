# MOVED
# ruff: noqa
from rlx.launch.node import (
    announce_folder,
    folder_before_restart as earlier_folder,
    wait_for_folder as learn_folder,
)
