"""Claiming a folder for a new run, and recording where the run comes from."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import secrets
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rlx.config.environments import PythonConfig
from rlx.config.schema import TrainConfig
from rlx.errors import InputError, RunError
from rlx.policies.files import PolicyFiles, find_init
from rlx.runs.folder import MONITOR_SUFFIX, RunFolder, SweepFolder, run_of_checkpoint
from rlx.runs.history import current_sources, origin_of, weights_digest
from rlx.runs.record import RunRecord, RunState, read_record, write_record
from rlx.system.files import PARTIAL_PREFIX, atomic_write
from rlx.system.locks import check_locking
from rlx.system.signals import Abandoned, StopRequest

_DRAFT = f"{PARTIAL_PREFIX}run-"
_PACKAGES = (
    "rlx",
    "stable-baselines3",
    "sb3-contrib",
    "torch",
    "gymnasium",
    "ale-py",
    "mujoco",
    "numpy",
)


def create_run(
    run: RunFolder,
    config: TrainConfig,
    command: str,
    overrides: list[str],
    working_dir: str,
    *,
    fill: Callable[[RunFolder, RunRecord], None] | None = None,
    **fields: Any,
) -> None:
    """Claim a folder and write the record of a new run, with any further `fields`.

    The run is "interrupted", so that starting it is a resume like any other. `fill` copies in
    what it starts from; by default, that is the policy that `init=` names.
    """
    init = find_init(config, working_dir) if config.init and not fill else None
    record = new_record(config, command, overrides, working_dir, **fields)
    with _drafted(run) if fill or init else _claimed(run) as folder:
        if fill:
            fill(folder, record)
        elif init:
            copy_init(init, folder, record)
        save_env_factory(folder, config)
        write_record(folder, record)


def copy_init(init: PolicyFiles, run: RunFolder, record: RunRecord) -> None:
    """Give a new run its copy of the policy that `init=` names, and note whose policy that is."""
    init.copy_to(run.init)
    record.init_weights = weights_digest(run.init)
    home = run_of_checkpoint(init.model.parent) or RunFolder(init.model.parent)
    with contextlib.suppress(InputError):
        record.origin = origin_of(home, read_record(home))


@contextlib.contextmanager
def _claimed(run: RunFolder) -> Iterator[RunFolder]:
    claim(run)
    with run.lock():
        # Another process may have been claiming it at the same moment.
        _refuse_if_occupied(run.path)
        yield run


@contextlib.contextmanager
def _drafted(run: RunFolder) -> Iterator[RunFolder]:
    """Yield a hidden folder, which becomes `run` if the block ends well and else is deleted.

    Half of a copy must never pass for a run: a fork's first checkpoint is its parent's.
    """
    refuse_if_taken(run)
    stop, made = StopRequest(may_exit=False), folders_to_make(run)
    home = run.path.parent if made else run.path
    draft = RunFolder(home / f"{_DRAFT}{secrets.token_hex(4)}")
    with stop.listening(), contextlib.suppress(Abandoned), contextlib.ExitStack() as undo:
        undo.callback(_remove_if_empty, made[1:])
        undo.callback(shutil.rmtree, draft.path, ignore_errors=True)
        _remove_abandoned_drafts(home)
        with _claimed(draft):
            with stop.abandon_after(0.0):
                yield draft
            _publish(draft, run)
    if stop.signal:
        signal.raise_signal(stop.signal)  # The caller's own handler is back.
        if not run.exists():
            raise RunError(f"{run.path} was not made, because a stop signal came.")


def _publish(draft: RunFolder, run: RunFolder) -> None:
    if draft.path.parent != run.path:
        with contextlib.suppress(OSError):  # Another process has made the folder since.
            draft.path.rename(run.path)
            return
    with _claimed(run):
        # Either of these two makes a folder a run, and both have the new settings, so they go last.
        last = [path for path in (draft.checkpoints, draft.record_file) if path.exists()]
        first = [path for path in draft.path.iterdir() if path not in (*last, draft.lock_file)]
        for path in *first, *last:
            path.replace(run.path / path.name)


def _remove_abandoned_drafts(home: Path) -> None:
    """Those of processes that were killed. A draft is locked before anything is copied into it."""
    for draft in map(RunFolder, home.glob(f"{_DRAFT}*")):
        if any(draft.path.glob("[!.]*")) and not draft.is_live():
            shutil.rmtree(draft.path, ignore_errors=True)


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


def new_record(
    config: TrainConfig, command: str, overrides: list[str], working_dir: str, **fields: Any
) -> RunRecord:
    """The record of a run that has not started."""
    record = RunRecord(
        state=RunState.INTERRUPTED,
        total_timesteps=config.total_timesteps,
        started=time.time(),
        command=command,
        overrides=overrides,
        working_dir=working_dir,
        versions=library_versions(),
        git_commit=_git_commit(working_dir),
        config=config.to_dict(),
        changes=[],
        **fields,
    )
    record.sources = current_sources(record)
    return record


def save_env_factory(run: RunFolder, config: TrainConfig) -> None:
    """Keep an environment that was given from Python, so that any process can build it."""
    if isinstance(config.env, PythonConfig) and config.env.pickled:
        with atomic_write(run.env_factory) as partial:
            partial.write_bytes(config.env.pickled)


def folders_to_make(folder: RunFolder | SweepFolder) -> list[Path]:
    """The folder and those of its parents that do not exist yet, innermost first."""
    return [path for path in (folder.path, *folder.path.parents) if not os.path.lexists(path)]


def claim(folder: RunFolder | SweepFolder) -> None:
    """Make the folder, or refuse without changing a byte of it."""
    refuse_if_taken(folder)
    made = folders_to_make(folder)
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        if not os.access(folder.path, os.W_OK | os.X_OK):
            raise PermissionError(None, "Permission denied")
        folder.lock_file.touch()
    except OSError as error:
        place = folder.path.parent if folder.path.name.startswith(_DRAFT) else folder.path
        raise InputError(
            f"Cannot write to {place}: {error.strerror}. Run rlx from another folder, "
            "or set hydra.run.dir=FOLDER (hydra.sweep.dir for a sweep)."
        ) from None
    try:
        check_locking(folder.lock_file)
    except InputError:
        with contextlib.suppress(OSError):
            folder.lock_file.unlink()
        _remove_if_empty(made)
        raise


def refuse_if_taken(folder: RunFolder | SweepFolder) -> None:
    """Raise if a folder holds a run, a sweep or the results of either."""
    if folder.is_live():
        raise InputError(
            f"{folder.path} is in use by a run that is still training. Choose another folder."
        )
    _refuse_if_occupied(folder.path)


def _refuse_if_occupied(path: Path) -> None:
    run = RunFolder(path)
    for place in path.resolve(), *path.resolve().parents:
        owner = RunFolder(place.parent)
        # A run prunes these folders, and reads whatever is in them as its own.
        if place in (owner.checkpoints, owner.replay, owner.ranks) and owner.exists():
            raise InputError(f"{path} lies inside the run {owner.path}. Choose another folder.")
    if run.exists() or SweepFolder(path).exists():
        raise InputError(
            f"{path} holds a run already. Continue it with `rlx resume`, or choose another folder."
        )
    with contextlib.suppress(OSError):
        logs = any(run.monitors.glob(f"*{MONITOR_SUFFIX}")) or any(run.tensorboard.glob("*"))
        if logs or run.policy_files() or run.checkpoints.exists() or run.evaluations.exists():
            raise InputError(f"{path} holds another run's results. Choose another folder.")
        for folder in run.replay, run.ranks, run.init.path, run.videos:
            if any(folder.glob("*")):
                raise InputError(
                    f"{folder} is not empty, and a run takes what is in it for its own. "
                    "Choose another folder."
                )


@functools.cache
def library_versions() -> dict[str, str]:
    """The versions of Python, of rlx and of the libraries that compute a run."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _git_commit(folder: str) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.strip() or None
