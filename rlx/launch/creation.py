"""Creating the folder of a new run, without ever overwriting another run's results."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from rlx.config.environments import PythonConfig
from rlx.config.schema import TrainConfig
from rlx.errors import InputError, RunError
from rlx.policies.files import PolicyFiles, find_init
from rlx.runs.folder import MONITOR_SUFFIX, RunFolder, SweepFolder, run_of_checkpoint
from rlx.runs.history import current_sources, library_versions, weights_digest
from rlx.runs.record import RunRecord, RunState
from rlx.runs.run import Run
from rlx.system import objects
from rlx.system.files import PARTIAL_PREFIX, atomic_write
from rlx.system.locks import check_locking
from rlx.system.signals import Abandoned, StopRequest

_DRAFT_PREFIX = f"{PARTIAL_PREFIX}run-"


def new_record(
    config: TrainConfig, command: str, overrides: list[str], working_dir: str, **fields: Any
) -> RunRecord:
    """Return the record of a run that has not started, with any further `fields`."""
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
        **fields,
    )
    record.sources = current_sources(record)
    return record


def _git_commit(folder: str) -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return result.stdout.strip() or None


def create_run(
    folder: RunFolder,
    config: TrainConfig,
    record: RunRecord,
    fill: Callable[[Run], None] | None = None,
) -> Run:
    """Claim a folder, and store a new run in it.

    `fill` copies in what the run starts from, and may edit its record. By default the run gets a
    copy of the policy that `init=` names.
    """
    init = find_init(config, record.working_dir) if config.init and not fill else None
    with _drafted(folder) if fill or init else _claimed(folder) as place:
        run = Run(place.path, record)
        if fill:
            fill(run)
        elif init:
            copy_init(init, run)
        save_python_objects(run, config)
        run.save()
    return Run(folder.path, run.record)


def copy_init(init: PolicyFiles, run: Run) -> None:
    """Copy the policy that `init=` names into a new run, and record where it comes from."""
    init.copy_to(run.init)
    run.record.init_weights = weights_digest(run.init)
    source = run_of_checkpoint(init.model.parent) or RunFolder(init.model.parent)
    if trained := Run.try_open(source.path):
        run.record.origin = trained.record.first_started


def save_python_objects(folder: RunFolder | SweepFolder, config: TrainConfig) -> None:
    """Store the environment and the objects that were given from Python, for any process to use."""
    objects.save(config.to_dict(), folder.objects)
    if isinstance(config.env, PythonConfig) and config.env.pickled:
        with atomic_write(folder.env_factory) as partial:
            partial.write_bytes(config.env.pickled)


# Claiming a folder


def claim(folder: RunFolder | SweepFolder) -> None:
    """Make the folder and its lock file, or raise without changing anything."""
    refuse_if_taken(folder)
    new_folders = folders_to_make(folder)
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        if not os.access(folder.path, os.W_OK | os.X_OK):
            raise PermissionError(None, "Permission denied")
        folder.lock_file.touch()
    except OSError as error:
        place = folder.path.parent if folder.path.name.startswith(_DRAFT_PREFIX) else folder.path
        raise InputError(
            f"Cannot write to {place}: {error.strerror}. Run rlx from another folder, "
            "or set hydra.run.dir=FOLDER (hydra.sweep.dir for a sweep)."
        ) from None
    try:
        check_locking(folder.lock_file)
    except InputError:
        with contextlib.suppress(OSError):
            folder.lock_file.unlink()
        remove_if_empty(new_folders)
        raise


@contextlib.contextmanager
def _claimed(run: RunFolder) -> Iterator[RunFolder]:
    """Claim a folder, and hold its lock."""
    claim(run)
    with run.lock():
        _refuse_if_occupied(run.path)  # Another process may have claimed it at the same moment.
        yield run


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
        has_logs = any(run.monitors.glob(f"*{MONITOR_SUFFIX}")) or any(run.tensorboard.glob("*"))
        if has_logs or run.policy_files() or run.checkpoints.exists() or run.evaluations.exists():
            raise InputError(f"{path} holds another run's results. Choose another folder.")
        for folder in run.replay, run.ranks, run.init.path, run.videos:
            if any(folder.glob("*")):
                raise InputError(
                    f"{folder} is not empty, and a run takes what is in it for its own. "
                    "Choose another folder."
                )


def folders_to_make(folder: RunFolder | SweepFolder) -> list[Path]:
    """Return the folder and its parents, as far as they do not exist yet, innermost first."""
    return [path for path in (folder.path, *folder.path.parents) if not os.path.lexists(path)]


def remove_if_empty(folders: Iterable[Path]) -> None:
    """Remove folders in turn, up to the first that is not empty."""
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()


# Drafts. A run that starts from copied files is put together in a hidden folder first. Otherwise a
# half-made fork could pass for a run, because its first checkpoint is a copy of its parent's.


@contextlib.contextmanager
def _drafted(run: RunFolder) -> Iterator[RunFolder]:
    """Yield a hidden folder, which becomes `run` if the block succeeds and is deleted if not."""
    refuse_if_taken(run)
    stop, new_folders = StopRequest(may_exit=False), folders_to_make(run)
    home = run.path.parent if new_folders else run.path
    draft = RunFolder(home / f"{_DRAFT_PREFIX}{secrets.token_hex(4)}")
    with stop.listening(), contextlib.suppress(Abandoned), contextlib.ExitStack() as clean_up:
        clean_up.callback(remove_if_empty, new_folders[1:])
        clean_up.callback(shutil.rmtree, draft.path, ignore_errors=True)
        _remove_abandoned_drafts(home)
        with _claimed(draft):
            with stop.abandon_after(0.0):
                yield draft
            _move_into_place(draft, run)
    if stop.signal:
        signal.raise_signal(stop.signal)  # The caller's own handler is back, and decides.
        if not run.exists():
            raise RunError(f"{run.path} was not made, because a stop signal came.")


def _move_into_place(draft: RunFolder, run: RunFolder) -> None:
    if draft.path.parent != run.path:
        with contextlib.suppress(OSError):  # Another process has made the folder since.
            draft.path.rename(run.path)
            return
    with _claimed(run):
        # Either of these two makes a folder count as a run, so they move last.
        last = [path for path in (draft.checkpoints, draft.record_file) if path.exists()]
        first = [path for path in draft.path.iterdir() if path not in (*last, draft.lock_file)]
        for path in *first, *last:
            path.replace(run.path / path.name)


def _remove_abandoned_drafts(home: Path) -> None:
    """Remove the drafts of killed processes. A live draft is locked before it gets any file."""
    for draft in map(RunFolder, home.glob(f"{_DRAFT_PREFIX}*")):
        if any(draft.path.glob("[!.]*")) and not draft.is_live():
            shutil.rmtree(draft.path, ignore_errors=True)
