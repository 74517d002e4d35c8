"""The checks before a run starts or resumes. None of them changes anything on disk."""

import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from rlx.config import resolve
from rlx.config.changes import changed_keys, keys_fixed_by_checkpoint, with_env_of
from rlx.config.rules import CALLBACKS_NEED_ONE_RANK
from rlx.config.schema import RESUMABLE_KEYS, TrainConfig, parse_config
from rlx.config.secrets import check_variables
from rlx.config.settings import validate
from rlx.errors import InputError
from rlx.launch.inspection import subclass_defaults
from rlx.launch.node import check_capacity, check_interface, this_node, torchrun_shape
from rlx.launch.repair import check_writable
from rlx.launch.slurm import check_submittable, is_queued, own_job
from rlx.policies.files import PolicyFiles, find_init
from rlx.policies.warm_start import check_init, with_init_normalizer
from rlx.runs.checkpoints import (
    Checkpoint,
    check_has_checkpoint,
    last_saved_step,
    list_checkpoints,
    newest_intact_policy,
)
from rlx.runs.folder import RunFolder
from rlx.runs.record import RunRecord, RunState
from rlx.runs.run import Run
from rlx.system.children import kill_descendants_on_exit
from rlx.system.clock import StallWatch, warn_of_stalls
from rlx.system.console import short_path
from rlx.system.user_code import add_to_module_path
from rlx.trackers.mirror import check_installed

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.callbacks import BaseCallback

log = logging.getLogger(__name__)


def torchrun_overrides() -> dict[str, int]:
    """Return the keys that torchrun's own arguments settle, if it started this process."""
    shape = torchrun_shape()
    return {"hardware.ranks": shape[0], "hardware.nodes": shape[1]} if shape else {}


# Any run


def check_startable(
    run: RunFolder,
    config: TrainConfig,
    callbacks: "Sequence[BaseCallback]" = (),
    *,
    is_remote: bool = False,
) -> "BaseAlgorithm":
    """Raise unless a run can start from here. Return the throwaway model built to find out.

    `is_remote` says that a Hydra launcher will start it, so this machine's limits do not apply.
    """
    check_variables(config.to_dict())
    _check_ranks(config, has_callbacks=bool(callbacks))
    hardware, on_slurm = config.hardware, config.hardware.launcher == "slurm"
    if on_slurm and not hardware.dry_run:
        check_submittable(run, config)
    if is_here := not (on_slurm or is_remote):
        check_capacity(config)
        if hardware.world_size > 1:
            check_interface()
    from rlx.training.preflight import trial_model  # Importing torch is slow, so it comes last.

    with kill_descendants_on_exit(), warn_of_stalls(StallWatch(), hardware.timeout):
        return trial_model(config, on_this_machine=is_here, callbacks=callbacks)


def _check_ranks(config: TrainConfig, *, has_callbacks: bool) -> None:
    """Raise unless something can start the ranks that the settings ask for."""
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
    if has_callbacks and hardware.world_size > 1:
        raise InputError(CALLBACKS_NEED_ONE_RANK)
    if has_callbacks and on_slurm:
        raise InputError(
            "A SLURM job cannot be given callbacks from Python. Name them in the configuration: "
            "callbacks.NAME._target_=module.Class."
        )


def with_subclass_values(config: TrainConfig) -> TrainConfig:
    """Return the settings to record: with the values that a subclass's own defaults give."""
    if not (own := subclass_defaults(config)):
        return config
    subclass, values = config.algo._target_, config.to_dict()
    for key, value in own.items():
        try:
            validate(type(config.algo), values["algo"] | {key: value})
        except InputError:
            message = "%s gives %s a value that algo.%s cannot hold. It trains on its own: %s."
            log.warning(message, subclass, key, key, value)
        else:
            values["algo"][key] = value
    completed = parse_config(values)
    if changed := [key for key in own if getattr(completed.algo, key) != getattr(config.algo, key)]:
        log.info("%s has defaults of its own for %s.", subclass, ", ".join(changed))
    return with_env_of(config, completed)


def checkpoint_mismatches(
    checkpoint: Checkpoint, model: "BaseAlgorithm", *, compare_activations: bool
) -> str:
    """Describe how a checkpoint's spaces and layers differ from a model's. Empty if they fit."""
    from rlx.policies.compatibility import model_mismatches
    from rlx.policies.saved_model import SavedModel

    saved = SavedModel.read(PolicyFiles.in_folder(checkpoint))
    return "; ".join(model_mismatches(saved, model, compare_activations=compare_activations))


# A new run


def check_new_run(
    run: RunFolder,
    config: TrainConfig,
    overrides: Sequence[str],
    callbacks: "Sequence[BaseCallback]" = (),
    *,
    is_remote: bool = False,
) -> TrainConfig:
    """Raise unless a new run can start. Return its settings, completed from the `init=` policy."""
    check_installed(config.logger)
    config = with_init_normalizer(config, overrides, os.getcwd())
    model = check_startable(run, config, callbacks, is_remote=is_remote)
    check_demos(config, model, os.getcwd())
    if config.init:
        check_init(config, find_init(config, os.getcwd()), model)
    return config


def check_demos(config: TrainConfig, model: "BaseAlgorithm", working_dir: str) -> None:
    """Raise unless a run without a checkpoint can start from `demos.source`, if that is set."""
    if config.demos.source:
        from rlx.demos import sources  # Importing torch is slow.

        sources.check_demos(config, model, working_dir)


# A resume


def resumed_config(run: Run, typed: Mapping[str, str]) -> TrainConfig:
    """Return a run's settings under the keys of a resume. Raise for a key that needs a fork."""
    words = [f"{key}={text}" for key, text in typed.items()]
    from_torchrun = [f"{key}={value}" for key, value in torchrun_overrides().items()]
    config = resolve(from_torchrun + words, saved=run.config)
    if changed := changed_keys(run.config, config):
        step = last_saved_step(run)
        if keys_fixed_by_checkpoint(run.config, config) or not step:
            words.insert(0, "checkpoint=0")
        elif config.total_timesteps <= step:
            words.append(f"total_timesteps={2 * step}")
        raise InputError(
            f"{changed[0]} cannot change in a resumed run, whose curve would no longer be one "
            f"experiment; only {', '.join(RESUMABLE_KEYS)} can. Go on in a new folder with:\n"
            + shlex.join(["rlx", "fork", short_path(run.path), *words])
        )
    return config


def is_complete(record: RunRecord, config: TrainConfig) -> bool:
    """Return whether a resume under `config` would have nothing to train."""
    if record.state is not RunState.FINISHED:
        return False
    if record.finish_reason:
        has_same_rules = config.to_dict()["stop"] == record.config["stop"]
        return has_same_rules and config.total_timesteps == record.total_timesteps
    return record.total_timesteps <= config.total_timesteps <= record.timesteps


def check_resumable(
    run: Run, config: TrainConfig, callbacks: "Sequence[BaseCallback]" = ()
) -> None:
    """Raise unless a run can go on from here under `config`."""
    if this_node(config.hardware).is_main:
        _check_folder(run, config)
    add_to_module_path(run.record.working_dir)
    add_to_module_path(os.getcwd())
    model = check_startable(run, config, callbacks)
    if not list_checkpoints(run):
        check_demos(config, model, run.record.working_dir)
    checkpoint = newest_intact_policy(run)
    if checkpoint and (
        found := checkpoint_mismatches(checkpoint, model, compare_activations=False)
    ):
        raise InputError(
            f"The environment or the network has changed since the run was saved: {found}. "
            "Nothing was changed. Put the code back as it was, or run it again from the start: "
            f"rlx fork {shlex.quote(short_path(run.path))} checkpoint=0"
        )


def _check_folder(run: Run, config: TrainConfig) -> None:
    if run.is_live():
        raise InputError(f"{short_path(run.path)} is still training. Stop it before you resume it.")
    job = run.record.slurm_job
    if job != own_job() and is_queued(job):
        raise InputError(f"SLURM job {job} has this run. Wait for it, or scancel it.")
    check_writable(run)
    check_has_checkpoint(run)
    step = last_saved_step(run)
    if config.total_timesteps < min(step, run.record.total_timesteps):
        raise InputError(
            f"total_timesteps={config.total_timesteps} is less than the {step:,} steps that "
            "this run has taken. It is the whole budget, so give a larger one."
        )
