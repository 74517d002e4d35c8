"""A fork: a new run that goes on from another's checkpoint, under changed settings."""

import contextlib
import dataclasses
import logging
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlx.config.changes import (
    changed_config,
    changed_keys,
    keys_fixed_by_checkpoint,
    without_secrets,
)
from rlx.config.overrides import concealed_word, parse_value
from rlx.config.schema import TrainConfig
from rlx.errors import InputError, RunError
from rlx.policies.files import PolicyFiles, find_init
from rlx.policies.warm_start import check_init, with_init_normalizer
from rlx.runs.checkpoints import Checkpoint, choose_checkpoint, list_checkpoints, newest_valid
from rlx.runs.creation import copy_init, create_run
from rlx.runs.folder import RunFolder
from rlx.runs.history import continued, origin_of
from rlx.runs.record import (
    INEXACT_RESUME,
    LOST_LOG,
    Parent,
    RunRecord,
    note_incident,
    read_config,
    read_record,
    write_record,
)
from rlx.runs.rewind import evaluations_size
from rlx.system.console import short_path

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fork:
    """A fork that has been planned, and has no folder yet."""

    parent: RunFolder
    checkpoint: Checkpoint | None  # None runs it again from the start
    config: TrainConfig
    typed: list[str]
    changed: list[str]

    @classmethod
    def plan(cls, parent: RunFolder, which: str | int, texts: Mapping[str, str]) -> "Fork":
        """Choose the checkpoint, and refuse the keys under which it could not go on."""
        saved, typed = read_config(parent), [f"{key}={text}" for key, text in texts.items()]
        config = changed_config(saved, {key: parse_value(key, text) for key, text in texts.items()})
        if (config.init, config.vecnormalize) != (saved.init, saved.vecnormalize):
            config = with_init_normalizer(config, typed, os.getcwd())
        changed = changed_keys(saved, config)
        config = without_secrets(config)  # An old parent may have one written out.
        if which == 0:
            return cls(parent, None, config, typed, changed)
        checkpoint = _choose(parent, which)
        for key in keys_fixed_by_checkpoint(saved, config):
            raise InputError(
                f"{key} cannot change at a checkpoint, whose networks, statistics, buffer or logs "
                "were made for the old value. Add checkpoint=0 to run it again from the start."
            )
        if config.total_timesteps <= checkpoint.step and (changed or "total_timesteps" in texts):
            raise InputError(
                f"The checkpoint at {checkpoint.step:,} steps has used up the budget. Add "
                f"total_timesteps={2 * checkpoint.step}, or choose an earlier checkpoint=."
            )
        # A fork's first checkpoint was made under the settings of its own parent.
        earlier = read_record(parent).parent
        if earlier and earlier.step == checkpoint.step:
            changed = list(dict.fromkeys([*earlier.changed, *changed]))
        return cls(parent, checkpoint, config, typed, changed)

    def check_fit(self, model: Any) -> None:
        """Raise unless what the fork starts from fits `model`, which has the fork's settings."""
        if self.checkpoint is None:
            if init := self._init():
                check_init(self.config, init, model)
        elif self.changed:
            from rlx.policies.saved_model import SavedModel

            saved = SavedModel.read(PolicyFiles.in_folder(self.checkpoint))
            if misfits := saved.misfits(model):
                raise InputError(
                    f"The checkpoint does not fit these settings: {'; '.join(misfits)}. "
                    "Add checkpoint=0 to run it again from the start."
                )

    def create(self, run: RunFolder, command: str) -> None:
        """Make the fork's folder. The parent is only read."""
        record, checkpoint = read_record(self.parent), self.checkpoint
        step = checkpoint.step if checkpoint else 0
        typed_keys = {word.partition("=")[0] for word in self.typed}
        kept = [w for w in record.overrides if w.lstrip("+").partition("=")[0] not in typed_keys]
        create_run(
            run,
            self.config,
            command,
            [*map(concealed_word, kept), *self.typed],
            record.working_dir if os.path.isdir(record.working_dir) else os.getcwd(),
            fill=self._fill,
            parent=Parent(os.path.realpath(self.parent.path), step, self.changed),
            python_callbacks=record.python_callbacks,
            python_code=record.python_code,
            python_modules=record.python_modules,
            timesteps=step,
        )
        log.info(
            "Forked %s at %s steps into %s.",
            *(short_path(self.parent.path), f"{step:,}", short_path(run.path)),
        )

    def _init(self) -> PolicyFiles | None:
        if not self.config.init:
            return None
        if {"init", "vecnormalize"}.isdisjoint(self.changed) and self.parent.init.model.exists():
            return PolicyFiles.in_folder(self.parent.init)
        return find_init(self.config, os.getcwd())

    def _fill(self, run: RunFolder, record: RunRecord) -> None:
        """Copy in what the fork starts from, and complete its record."""
        parent, checkpoint, theirs = self.parent, self.checkpoint, read_record(self.parent)
        if (checkpoint is None or parent.init.model.exists()) and (init := self._init()):
            copy_init(init, run, record)
        if checkpoint is None:
            return
        record.origin = origin_of(parent, theirs)
        record.init_weights = theirs.init_weights or record.init_weights
        vars(record).update(vars(continued(parent, checkpoint, record)))
        copy = self._copy_checkpoint(checkpoint, run)
        write_record(RunFolder(copy.path), record)
        # They are part of the curve so far.
        for each in theirs.incidents:
            if each.step < checkpoint.step and each.kind in (INEXACT_RESUME, LOST_LOG, "worker"):
                note_incident(run, each.kind, each.step, each.message)

    def _copy_checkpoint(self, checkpoint: Checkpoint, run: RunFolder) -> Checkpoint:
        """Copy the checkpoint, its replay buffer, and the logs as far as it had got."""
        parent = self.parent
        copy = dataclasses.replace(checkpoint, path=run.checkpoints / str(checkpoint.step))
        copy.path.mkdir(parents=True)
        with contextlib.suppress(FileNotFoundError):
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
            _copy_start(parent.path / name, run.path / name, size)
        return copy


def _choose(parent: RunFolder, which: str | int) -> Checkpoint:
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


def _copy_start(source: Path, destination: Path, size: int) -> None:
    if not source.exists():
        log.warning("%s is gone, so the fork's curve lacks what it held.", source)
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, destination)
    os.truncate(destination, min(size, destination.stat().st_size))
