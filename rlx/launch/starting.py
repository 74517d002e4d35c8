"""What `train` and `resume` share: checking a run against this machine, and starting it."""

import os

from rlx.config.schema import TrainConfig
from rlx.errors import InputError
from rlx.launch import slurm
from rlx.launch.local import launch
from rlx.launch.node import this_node, torchrun_shape
from rlx.runs.folder import RunFolder
from rlx.system.allocator import keep_freed_memory
from rlx.system.children import guarding_descendants
from rlx.system.console import JOB_LABEL_VARIABLE, announce
from rlx.system.cores import cores_are_busy, spin_briefly


def torchrun_overrides() -> dict[str, int]:
    """The keys that torchrun's own arguments settle, if it started this process."""
    shape = torchrun_shape()
    return {"hardware.ranks": shape[0], "hardware.nodes": shape[1]} if shape else {}


def tune_process(config: TrainConfig) -> None:
    """Set this process up for training, for good. Call it before torch is imported."""
    keep_freed_memory()
    if config.hardware.launcher != "slurm" and (config.video.every or cores_are_busy()):
        spin_briefly()


def check_startable(run: RunFolder, config: TrainConfig) -> None:
    """Raise unless the run can start from here, before any folder is made or changed."""
    hardware, shape = config.hardware, torchrun_shape()
    on_slurm = hardware.launcher == "slurm"
    if shape and (on_slurm or shape != (hardware.ranks, hardware.nodes)):
        raise InputError(
            f"torchrun started {shape[0]} rank(s) on each of {shape[1]} node(s). "
            "Leave out hardware.ranks, hardware.nodes and hardware=slurm."
        )
    if hardware.nodes > 1 and not (on_slurm or shape):
        raise InputError(
            f"hardware.nodes={hardware.nodes} needs something to start the other machines: "
            "add hardware=slurm, or run under torchrun. hardware.ranks starts ranks here."
        )
    if on_slurm and not hardware.dry_run:
        slurm.check_submittable(run, config)
    from rlx.training.preflight import check_trainable

    with guarding_descendants():
        check_trainable(config, on_this_machine=not on_slurm)


def start(run: RunFolder, config: TrainConfig) -> int:
    """Train the run here, or submit it to SLURM. Returns the exit code."""
    if config.hardware.launcher != "slurm":
        owns_terminal = JOB_LABEL_VARIABLE not in os.environ
        return launch(run, this_node(config.hardware), config, owns_terminal=owns_terminal)
    announce(
        slurm.job_script(run, config) if config.hardware.dry_run else slurm.submit(run, config)
    )
    return 0
