"""Forks. A fork is a new run that continues from another run's checkpoint, with new settings."""

import contextlib
import dataclasses
import logging
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rlx.config import resolve
from rlx.config.changes import (
    changed_keys,
    keys_fixed_by_checkpoint,
    without_secrets,
)
from rlx.config.rules import warn_of_idle_keys
from rlx.config.schema import TrainConfig
from rlx.config.words import concealed_word
from rlx.errors import InputError, RunError
from rlx.launch import checks, creation
from rlx.launch.caller import Caller, PythonCall
from rlx.launch.start import Launch, set_up_process
from rlx.policies.files import PolicyFiles, find_init
from rlx.policies.warm_start import check_init, with_init_normalizer
from rlx.runs.checkpoints import Checkpoint, choose_checkpoint, list_checkpoints, newest_valid
from rlx.runs.folder import RunFolder
from rlx.runs.history import continued
from rlx.runs.logs import evaluations_size
from rlx.runs.record import IncidentKind, Parent, RunRecord
from rlx.runs.run import Run
from rlx.system.console import short_path
from rlx.system.user_code import add_to_module_path

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm

# A fork inherits these incidents, because they affect the part of the curve that it copies.
_INHERITED = IncidentKind.INEXACT_RESUME, IncidentKind.LOST_EPISODES, IncidentKind.WORKER_REPLACED

log = logging.getLogger(__name__)


def prepare_fork(
    path: Path,
    parent: Run,
    which: str | int,
    typed: Mapping[str, str],
    command: str,
    python: PythonCall | None = None,
) -> Launch:
    """Check that `parent` can be forked under the keys in `typed`, and create the fork in `path`.

    `which` is the value of `checkpoint=`, and `python` is None for a command. The parent's folder
    is only read.
    """
    folder, fork = RunFolder(path), Fork.plan(parent, which, typed)
    if path.resolve().is_relative_to(parent.path.resolve()) and parent.path != Path.cwd():
        raise InputError(f"{path} lies inside the parent. Choose another hydra.run.dir.")
    creation.refuse_if_taken(folder)
    add_to_module_path(parent.record.working_dir)
    add_to_module_path(os.getcwd())
    warn_of_idle_keys(fork.config)
    if python is None:
        set_up_process(fork.config)
    caller = python.caller if python else Caller()
    model = checks.check_startable(folder, fork.config, caller.callbacks)
    fork.check_fit(model)
    if fork.checkpoint is None:
        checks.check_demos(fork.config, model, parent.record.working_dir)

    record = fork.new_record(command, python)
    if fork.config.hardware.dry_run:
        return Launch(Run(path, record), fork.config, caller)
    new_folders = creation.folders_to_make(folder)
    run = creation.create_run(folder, fork.config, record, fork.fill)
    steps = f"{record.timesteps:,}"
    log.info("Forked %s at %s steps into %s.", short_path(parent.path), steps, short_path(path))
    return Launch(run, fork.config, caller, is_new=True, new_folders=new_folders)


@dataclass(frozen=True)
class Fork:
    """A fork that has been planned, and has no folder yet."""

    parent: Run
    checkpoint: Checkpoint | None  # None trains again from the start
    config: TrainConfig
    words: list[str]  # the key=value words that the user typed
    changed: list[str]  # the keys that differ from those under which the checkpoint was made

    @classmethod
    def plan(cls, parent: Run, which: str | int, typed: Mapping[str, str]) -> "Fork":
        """Choose the checkpoint, and raise for keys under which training could not continue."""
        saved, words = parent.config, [f"{key}={text}" for key, text in typed.items()]
        config = resolve(words, saved=saved)
        if (config.init, config.vecnormalize) != (saved.init, saved.vecnormalize):
            config = with_init_normalizer(config, words, os.getcwd())
        changed = changed_keys(saved, config)
        config = without_secrets(config)  # The fork must not copy a secret that the parent stores.
        if which == 0:
            return cls(parent, None, config, words, changed)
        checkpoint = _choose_checkpoint(parent, which)
        if fixed := keys_fixed_by_checkpoint(saved, config):
            raise InputError(
                f"{fixed[0]} cannot change at a checkpoint, whose networks, statistics, buffer or "
                "logs were made for the old value. Add checkpoint=0 to run it again from the start."
            )
        if config.total_timesteps <= checkpoint.step and (changed or "total_timesteps" in typed):
            raise InputError(
                f"The checkpoint at {checkpoint.step:,} steps has used up the budget. Add "
                f"total_timesteps={2 * checkpoint.step}, or choose an earlier checkpoint=."
            )
        # If the parent is a fork too, its first checkpoint was made under its own parent's keys.
        changed = list(dict.fromkeys([*parent.record.forked_keys(checkpoint.step), *changed]))
        return cls(parent, checkpoint, config, words, changed)

    def check_fit(self, model: "BaseAlgorithm") -> None:
        """Raise unless the starting weights fit `model`, which has the fork's settings."""
        if self.checkpoint is None:
            if init := self._init():
                check_init(self.config, init, model)
        elif self.changed:
            found = checks.checkpoint_mismatches(self.checkpoint, model, compare_activations=True)
            if found:
                raise InputError(
                    f"The checkpoint does not fit these settings: {found}. "
                    "Add checkpoint=0 to run it again from the start."
                )

    def new_record(self, command: str, python: PythonCall | None) -> RunRecord:
        """Return the fork's record, as far as it does not depend on the files that it copies."""
        parent, step = self.parent.record, self.checkpoint.step if self.checkpoint else 0
        typed_keys = {word.partition("=")[0] for word in self.words}
        kept = [w for w in parent.overrides if w.lstrip("+").partition("=")[0] not in typed_keys]
        names = "python_callbacks", "python_code", "python_modules"
        code = {name: getattr(parent, name) for name in names}
        return creation.new_record(
            self.config,
            command,
            [*map(concealed_word, kept), *self.words],
            parent.working_dir if os.path.isdir(parent.working_dir) else os.getcwd(),
            parent=Parent(os.path.realpath(self.parent.path), step, self.changed),
            timesteps=step,
            **(python.record_fields(self.config, parent) if python else code),
        )

    def fill(self, run: Run) -> None:
        """Copy in what the fork starts from, and complete its record."""
        parent, checkpoint = self.parent, self.checkpoint
        if (checkpoint is None or parent.init.model.exists()) and (init := self._init()):
            creation.copy_init(init, run)
        if checkpoint is None:
            return
        run.record = continued(run.record, parent, checkpoint)
        run.record.origin = parent.record.first_started
        run.record.init_weights = parent.record.init_weights or run.record.init_weights
        run.record.demo_steps = parent.record.demo_steps
        run.record.demo_digest = parent.record.demo_digest
        copy = _copy_checkpoint(parent, checkpoint, run)
        Run(copy.path, run.record).save()  # The checkpoint's spare run.json must be the fork's.
        for incident in parent.record.incidents:
            if incident.step < checkpoint.step and incident.kind in _INHERITED:
                run.note(incident.kind, incident.step, incident.message, incident.cause)

    def _init(self) -> PolicyFiles | None:
        """Return the policy that `init=` names: the parent's copy, unless the key has changed."""
        if not self.config.init:
            return None
        if {"init", "vecnormalize"}.isdisjoint(self.changed) and self.parent.init.model.exists():
            return PolicyFiles.in_folder(self.parent.init)
        return find_init(self.config, os.getcwd())


def _choose_checkpoint(parent: Run, which: str | int) -> Checkpoint:
    """Return the checkpoint that `which` names. A fork needs its replay buffer too."""
    if not list_checkpoints(parent):
        weights = f", with init={short_path(parent.model)} to start from its weights"
        raise InputError(
            f"{short_path(parent.path)} has no checkpoint. Add checkpoint=0 to run it again from "
            f"the start{weights if parent.model.exists() else ''}."
        )
    if which == "latest" and (newest := newest_valid(parent, with_replay=True)):
        return newest
    checkpoint = choose_checkpoint(parent, which)
    if damage := checkpoint.damage(with_replay=True):
        raise InputError(
            f"The replay buffer of checkpoint {checkpoint.step} is not whole ({damage}). Choose "
            f"another, or take its weights alone: checkpoint=0 init={short_path(checkpoint.path)}"
        )
    return checkpoint


def _copy_checkpoint(parent: RunFolder, checkpoint: Checkpoint, run: RunFolder) -> Checkpoint:
    """Copy a checkpoint, its replay buffer and the logs up to its step. Return the copy."""
    copy = dataclasses.replace(checkpoint, path=run.checkpoints / str(checkpoint.step))
    copy.path.mkdir(parents=True)
    with contextlib.suppress(FileNotFoundError):  # The check below names the missing file.
        for path in filter(Path.is_file, checkpoint.path.iterdir()):
            shutil.copyfile(path, copy.path / path.name)
        for name in checkpoint.manifest()["replay"]:
            run.replay.mkdir(exist_ok=True)
            shutil.copyfile(parent.replay / name, run.replay / name)
    if damage := copy.damage(with_replay=True):
        raise RunError(f"The parent pruned the checkpoint as it was copied ({damage}). Retry.")
    sizes = dict(copy.manifest()["logs"])
    if parent.evaluations.exists():
        sizes[parent.evaluations.name] = evaluations_size(parent, checkpoint.step)
    for name, size in sizes.items():
        _copy_first_bytes(parent.path / name, run.path / name, size)
    return copy


def _copy_first_bytes(source: Path, destination: Path, size: int) -> None:
    if not source.exists():
        log.warning("%s is gone, so the fork's curve lacks what it held.", source)
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)
    os.truncate(destination, min(size, destination.stat().st_size))
