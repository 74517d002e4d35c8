"""Gives the stand-in GPUs to those of rlx's processes that build models."""

import os
import sys

if "STAND_IN_GPUS" in os.environ and any(
    word in ("rlx", "rlx.launch.slurm")
    or word.endswith(("rank_process", "fork_server", "preloading", "._submit"))
    for word in sys.orig_argv
):
    import stand_in

    stand_in.install()
