"""Claiming a folder for a new run, and recording where the run comes from."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rlx.config.environments import PythonConfig
from rlx.config.schema import TrainConfig
from rlx.errors import InputError
from rlx.runs.folder import MONITOR_SUFFIX, RunFolder, SweepFolder
from rlx.runs.policy_files import find_init
from rlx.runs.record import RunRecord, write_record
from rlx.system.atomic import replacing
from rlx.system.locks import check_locking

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
    fill: Callable[[], None] | None = None,
    **fields: Any,
) -> None:
    """Claim a folder and write the record of a new run, with any further `fields`.

    The run is "interrupted", so that starting it is a resume like any other. `fill` copies in
    what it starts from; by default, that is the policy that `init=` names.
    """
    init = find_init(config.init, working_dir) if config.init and not fill else None
    claim(run)
    record = new_record(config, command, overrides, working_dir, **fields)
    lock = run.lock()
    try:
        # Another process may have been claiming it at the same moment.
        _refuse_if_occupied(run.path)
        if fill:
            fill()
        elif init:
            init.copy_to(run.init)
        save_env_factory(run, config)
        write_record(run, record)
    finally:
        lock.release()


def new_record(
    config: TrainConfig, command: str, overrides: list[str], working_dir: str, **fields: Any
) -> RunRecord:
    """The record of a run that has not started."""
    return RunRecord(
        state="interrupted",
        total_timesteps=config.total_timesteps,
        started=time.time(),
        command=command,
        overrides=overrides,
        working_dir=working_dir,
        versions=library_versions(),
        git_commit=_git_commit(working_dir),
        config=config.to_dict(),
        **fields,
    )


def save_env_factory(run: RunFolder, config: TrainConfig) -> None:
    """Keep an environment that was given from Python, so that any process can build it."""
    if isinstance(config.env, PythonConfig) and config.env.pickled:
        with replacing(run.env_factory) as partial:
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
        raise InputError(
            f"Cannot write to {folder.path}: {error.strerror}. Run rlx from another folder, "
            "or set hydra.run.dir=FOLDER (hydra.sweep.dir for a sweep)."
        ) from None
    try:
        check_locking(folder.lock_file)
    except InputError:
        with contextlib.suppress(OSError):
            folder.lock_file.unlink()
            for each in made:
                each.rmdir()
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
