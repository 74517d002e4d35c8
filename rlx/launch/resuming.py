"""Continuing a run in its own folder: what may change, and what must hold."""

import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from rlx.config.changes import SAFE, changed_config, changed_keys, keys_fixed_by_checkpoint
from rlx.config.overrides import parse_value
from rlx.config.schema import TrainConfig
from rlx.errors import InputError
from rlx.launch.node import this_node
from rlx.launch.repair import check_finished_run, check_writable
from rlx.launch.slurm import is_queued, own_job
from rlx.launch.starting import check_startable, torchrun_overrides
from rlx.policies.files import PolicyFiles
from rlx.runs.checkpoints import check_has_checkpoint, list_checkpoints, newest_whole_policy
from rlx.runs.folder import RunFolder
from rlx.runs.record import RunRecord, read_config, read_record, update_record
from rlx.system.console import short_path
from rlx.system.user_code import add_to_module_path

log = logging.getLogger(__name__)


def resumed_config(run: RunFolder, typed: Mapping[str, str]) -> TrainConfig:
    """A run's configuration under the keys of a resume. Any that only a fork may change raises."""
    saved = read_config(run)
    overrides = {key: parse_value(key, text) for key, text in typed.items()}
    config = changed_config(saved, torchrun_overrides() | overrides)
    if changed := changed_keys(saved, config):
        words = [f"{key}={text}" for key, text in typed.items()]
        reached = max((each.step for each in list_checkpoints(run)), default=0)
        if keys_fixed_by_checkpoint(saved, config) or not reached:
            words.insert(0, "checkpoint=0")
        elif config.total_timesteps <= reached:
            words.append(f"total_timesteps={2 * reached}")
        raise InputError(
            f"{changed[0]} cannot change in a resumed run, whose curve would no longer be one "
            f"experiment; only {', '.join(SAFE)} can. Go on in a new folder with:\n"
            + shlex.join(["rlx", "fork", short_path(run.path), *words])
        )
    return config


def is_complete(record: RunRecord, config: TrainConfig) -> bool:
    """Whether a resume under `config` would have nothing to do."""
    if record.state != "finished":
        return False
    if record.finish_reason:
        same_rules = config.to_dict()["stop"] == record.config["stop"]
        return same_rules and config.total_timesteps == record.total_timesteps
    return record.total_timesteps <= config.total_timesteps <= record.timesteps


def resume_finished(run: RunFolder, config: TrainConfig) -> None:
    """All that a resume does to a run that is complete: mend it, and take a new name or tags."""
    check_finished_run(run, config)
    saved = read_config(run)
    if (config.name, config.tags) != (saved.name, saved.tags):
        check_writable(run)
        with run.lock():
            labels = {"name": config.name, "tags": config.tags}
            update_record(run, config=read_record(run).config | labels)
        log.info("%s has its new name and tags.", short_path(run.path))
    if config.logger != saved.logger:
        log.warning("logger= has no effect on a finished run. rlx sync takes the same keys.")


def describe_completion(run: RunFolder, record: RunRecord) -> str:
    """What to tell someone who resumes a run that is complete."""
    if record.finish_reason:
        return (
            f"{short_path(run.path)} has finished at {record.timesteps:,} steps, because "
            f"{record.finish_reason}. To train on, change the stop keys or total_timesteps."
        )
    return (
        f"{short_path(run.path)} has finished its {record.timesteps:,} steps. "
        "To train on, add a larger total_timesteps=N."
    )


def check_resumable(run: RunFolder, config: TrainConfig, callbacks: Sequence[Any] = ()) -> None:
    """Raise unless the run can go on from here, before anything in its folder is changed."""
    record = read_record(run)
    if this_node(config.hardware).leads:
        _check_folder(run, record, config)
    add_to_module_path(record.working_dir)
    add_to_module_path(os.getcwd())
    _check_fit(run, check_startable(run, config, callbacks))


def _check_fit(run: RunFolder, model: Any) -> None:
    from rlx.policies.saved_model import SavedModel

    if checkpoint := newest_whole_policy(run):
        saved = SavedModel.read(PolicyFiles.in_folder(checkpoint))
        if misfits := saved.misfits(model, by_activation=False):
            folder = shlex.quote(short_path(run.path))
            raise InputError(
                f"The environment or the network has changed since the run was saved: "
                f"{'; '.join(misfits)}. Nothing was changed. Put the code back as it was, or run "
                f"it again from the start: rlx fork {folder} checkpoint=0"
            )


def _check_folder(run: RunFolder, record: RunRecord, config: TrainConfig) -> None:
    if run.is_live():
        raise InputError(f"{short_path(run.path)} is still training. Stop it before you resume it.")
    if record.slurm_job != own_job() and is_queued(record.slurm_job):
        raise InputError(f"SLURM job {record.slurm_job} has this run. Wait for it, or scancel it.")
    check_writable(run)
    check_has_checkpoint(run)
    reached = max((each.step for each in list_checkpoints(run)), default=0)
    if config.total_timesteps < min(reached, record.total_timesteps):
        raise InputError(
            f"total_timesteps={config.total_timesteps} is less than the {reached:,} steps that "
            "this run has taken. It is the whole budget, so give a larger one."
        )
