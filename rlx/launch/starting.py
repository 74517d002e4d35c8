"""Checking a run against this machine, and starting it."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from typing import Any

from rlx.config.rules import CALLBACKS_NEED_ONE_RANK
from rlx.config.schema import TrainConfig
from rlx.config.secrets import check_variables
from rlx.errors import InputError
from rlx.launch import slurm
from rlx.launch.caller import Caller
from rlx.launch.capacity import check_capacity
from rlx.launch.local import launch
from rlx.launch.node import check_interface, this_node, torchrun_shape
from rlx.policies.files import find_init
from rlx.policies.warm_start import check_init, with_init_normalizer
from rlx.runs.folder import RunFolder
from rlx.system.children import kill_descendants_on_exit
from rlx.system.clock import StallWatch, warn_of_stalls
from rlx.system.console import JOB_LABEL_VARIABLE, ignore_broken_pipes, print_result
from rlx.system.resources import cores_are_busy, keep_freed_memory, short_spin_variables
from rlx.trackers.mirror import check_installed


def torchrun_overrides() -> dict[str, int]:
    """The keys that torchrun's own arguments settle, if it started this process."""
    shape = torchrun_shape()
    return {"hardware.ranks": shape[0], "hardware.nodes": shape[1]} if shape else {}


def tune_process(config: TrainConfig) -> None:
    """Set this process up for training, for good. Call it before torch is imported."""
    ignore_broken_pipes()
    if "torch" not in sys.modules:
        os.environ.update(thread_variables(config))


def thread_variables(config: TrainConfig, parallel: int = 1) -> dict[str, str]:
    """The environment in which to import torch, for `parallel` such runs at a time."""
    if config.hardware.launcher == "slurm":
        return {}
    return short_spin_variables() if parallel > 1 or config.video.every or cores_are_busy() else {}


def check_new_run(
    run: RunFolder,
    config: TrainConfig,
    overrides: Sequence[str],
    callbacks: Sequence[Any] = (),
    *,
    is_remote: bool = False,
) -> TrainConfig:
    """Raise unless a new run can start. Returns its configuration, completed by `init=`."""
    check_installed(config.logger)
    config = with_init_normalizer(config, overrides, os.getcwd())
    model = check_startable(run, config, callbacks, is_remote=is_remote)
    if config.init:
        check_init(config, find_init(config, os.getcwd()), model)
    return config


def check_startable(
    run: RunFolder, config: TrainConfig, callbacks: Sequence[Any] = (), *, is_remote: bool = False
) -> Any:
    """Raise unless the run can start from here, before any folder is made or changed.

    Returns the throwaway model that was built to find out. `is_remote` says that a launcher of
    Hydra's is to start it, so that this machine's GPUs and memory are beside the point.
    """
    check_variables(config.to_dict())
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
    if callbacks and hardware.world_size > 1:
        raise InputError(CALLBACKS_NEED_ONE_RANK)
    if callbacks and on_slurm:
        raise InputError(
            "A SLURM job cannot be given callbacks from Python. Name them in the configuration: "
            "callbacks.NAME._target_=module.Class."
        )
    if on_slurm and not hardware.dry_run:
        slurm.check_submittable(run, config)
    if is_here := not (on_slurm or is_remote):
        check_capacity(config)
        if hardware.world_size > 1:
            check_interface()
    from rlx.training.preflight import trial_model

    with kill_descendants_on_exit(), warn_of_stalls(StallWatch(), hardware.timeout):
        return trial_model(config, on_this_machine=is_here, callbacks=callbacks)


def start(run: RunFolder, config: TrainConfig, caller: Caller) -> int:
    """Train the run here, or submit it to SLURM. Returns the exit code."""
    if config.hardware.launcher != "slurm":
        if not caller.is_library:
            # Any earlier, it would keep the throwaway model's buffers too.
            keep_freed_memory()
        caller = dataclasses.replace(caller, owns_terminal=JOB_LABEL_VARIABLE not in os.environ)
        return launch(run, this_node(config.hardware), config, caller)
    print_result(
        slurm.job_script(run, config) if config.hardware.dry_run else slurm.submit(run, config)
    )
    return 0
