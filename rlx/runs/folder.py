"""The layout of a run's folder and of a sweep's, and how to find runs. Every file name is here."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from rlx.errors import InputError
from rlx.system import locks

MONITOR_SUFFIX = ".monitor.csv"


@dataclass(frozen=True)
class PolicyFolder:
    """A folder with a saved policy: a run, or one of its checkpoints."""

    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model.zip"

    @property
    def normalizer(self) -> Path:
        return self.path / "vecnormalize.pkl"

    @property
    def algorithm_state(self) -> Path:
        """The `state_dict` of a user's subclass, on which its actions may depend."""
        return self.path / "algorithm_state.pkl"

    @property
    def env_state(self) -> Path:
        """The state of the environment and its wrappers that the policy was trained with."""
        return self.path / "env_state.pkl"

    def policy_files(self) -> list[Path]:
        """Return the policy's files that exist, with the model last."""
        paths = self.algorithm_state, self.env_state, self.normalizer, self.model
        return [path for path in paths if path.exists()]


@dataclass(frozen=True)
class _LockableFolder:
    """A folder with a record, on which one process at a time may work."""

    path: Path

    @property
    def record_file(self) -> Path:
        raise NotImplementedError

    @property
    def lock_file(self) -> Path:
        return self.path / ".lock"

    @property
    def env_factory(self) -> Path:
        """The pickled class or function of an environment that was given from Python."""
        return self.path / "env.pkl"

    @property
    def objects(self) -> Path:
        """The pickles of the Python objects that are the values of keys."""
        return self.path / "objects"

    def exists(self) -> bool:
        """Return whether the folder has its record."""
        return os.path.isfile(self.record_file)

    def is_live(self) -> bool:
        """Return whether a process is working on the folder now, whatever the record says."""
        return locks.is_held(self.lock_file)

    def lock(self) -> FileLock:
        """Take the folder's lock, or raise InputError if another process has it."""
        return locks.acquire(
            self.lock_file,
            f"{self.path} is in use by a run that is still training. "
            "Stop it first, or choose another folder.",
            patience=0.5,  # A reader that calls `is_live` holds the lock for an instant.
        )


@dataclass(frozen=True)
class RunFolder(PolicyFolder, _LockableFolder):
    """The paths of one run, which need not exist. `rlx.runs.run.Run` adds the record."""

    def exists(self) -> bool:
        """Return whether this is a run. A checkpoint has a copy of run.json, but is not one."""
        return super().exists() and not is_checkpoint(self.path)

    def has_lost_record(self) -> bool:
        """Return whether this was a run until its run.json was deleted."""
        return not os.path.exists(self.record_file) and any(self.checkpoints.glob("*/state.0.pt"))

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Show the run as starting, until the block ends or training deletes the marker."""
        with contextlib.ExitStack() as held:
            with contextlib.suppress(OSError):
                held.enter_context(FileLock(self.start_marker, timeout=1))
                held.callback(self.start_marker.unlink, missing_ok=True)
            yield

    def is_starting(self) -> bool:
        """Return whether a process is about to train the run."""
        return locks.is_held(self.start_marker)

    @property
    def start_marker(self) -> Path:
        return self.path / ".starting"

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def monitors(self) -> Path:
        return self.path / "monitor"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def replay(self) -> Path:
        return self.path / "replay"

    @property
    def init(self) -> PolicyFolder:
        """The run's own copy of the policy that `init=` named."""
        return PolicyFolder(self.path / "init")

    @property
    def set_aside(self) -> Path:
        return self.path / "set-aside"

    def next_set_aside(self) -> Path:
        """Return the first numbered folder in set-aside/ that does not exist yet."""
        folders = (self.set_aside / str(number) for number in itertools.count(1))
        return next(path for path in folders if not path.exists())

    @property
    def ranks(self) -> Path:
        return self.path / "ranks"

    @property
    def slurm(self) -> Path:
        return self.path / "slurm"

    @property
    def evaluations(self) -> Path:
        return self.path / "evaluations.csv"

    @property
    def final_scores(self) -> Path:
        """The returns of a finished run's baselines and of its held-out test."""
        return self.path / "final_scores.json"

    @property
    def incidents_file(self) -> Path:
        return self.path / "incidents.jsonl"

    @property
    def videos(self) -> Path:
        return self.path / "videos"

    @property
    def console_log(self) -> Path:
        """What a job printed while its sweep had the terminal."""
        return self.path / "console.log"

    @property
    def curve(self) -> Path:
        return self.path / "curve.png"

    @property
    def trackers(self) -> Path:
        """The trackers' own logs and files."""
        return self.path / "trackers"

    def finished_videos(self) -> list[Path]:
        """Return the videos that are named after a step, oldest first."""
        videos = [path for path in self.videos.glob("*") if path.stem.isdecimal()]
        return sorted(videos, key=lambda path: int(path.stem))

    def monitor(self, rank: int, env: int) -> Path:
        """Return the Monitor file of one environment."""
        return self.monitors / f"{rank}.{env}{MONITOR_SUFFIX}"

    def log(self, rank: int) -> Path:
        """Return the file with one rank's diagnostics."""
        return self.path / ("train.log" if rank == 0 else f"train.{rank}.log")

    def video(self, step: int, file_format: str) -> Path:
        """Return the video of the policy at one step."""
        return self.videos / f"{step}.{file_format}"


@dataclass(frozen=True)
class SweepFolder(_LockableFolder):
    """The paths of a sweep or a search, which holds a run for each job."""

    @property
    def record_file(self) -> Path:
        return self.path / "sweep.json"

    @property
    def name(self) -> str:
        """The sweep's name. A folder that is named by the time of day gets its date too."""
        is_dated = re.fullmatch(r"\d{4}-\d\d-\d\d", self.path.parent.name)
        return f"{self.path.parent.name}/{self.path.name}" if is_dated else self.path.name

    def has_lost_record(self) -> bool:
        """Return whether this was a sweep until its sweep.json was deleted."""
        was_sweep = os.path.isfile(self.hydra_record) and os.path.exists(self.lock_file)
        return was_sweep and not os.path.exists(self.record_file)

    @property
    def winner(self) -> Path:
        """The best settings that a search has found."""
        return self.path / "best.yaml"

    @property
    def hydra_record(self) -> Path:
        return self.path / "multirun.yaml"


def is_checkpoint(path: Path) -> bool:
    """Return whether a folder is a checkpoint, by its place in a run or by what it holds."""
    return run_of_checkpoint(path) is not None or os.path.isfile(path / "state.0.pt")


def run_of_checkpoint(path: Path) -> RunFolder | None:
    """Return the run whose checkpoints/ holds a folder, if any does."""
    place = Path(os.path.realpath(path))
    run = RunFolder(place.parent.parent)
    is_run = os.path.isfile(run.record_file) or os.path.isdir(run.monitors)
    return run if place.parent == run.checkpoints and is_run else None


def refuse_checkpoints(paths: list[Path]) -> None:
    """Raise if a path names a checkpoint, or a run's checkpoints/, in place of a run."""
    for path in paths:
        if run := run_of_checkpoint(path) or run_of_checkpoint(path / "0"):
            raise InputError(f"{path} is not a run, but belongs to one. Name the run: {run.path}")
        if is_checkpoint(path):
            raise InputError(f"{path} is a checkpoint, not a run. Name the run that it came from.")


def owner_of(path: Path) -> Path | None:
    """Return the run or sweep that keeps one of its own files at this path, if any does."""
    place = Path(os.path.realpath(path))
    if place == SweepFolder(place.parent).record_file and place.exists():
        return place.parent
    for run in map(RunFolder, place.parents):
        files = [run.record_file, run.evaluations, run.incidents_file, run.env_factory]
        files.append(run.final_scores)
        folders = [run.checkpoints, run.replay, run.monitors, run.set_aside]
        folders += [run.init.path, run.objects]
        is_own = place in files + run.policy_files() or any(map(place.is_relative_to, folders))
        if is_own and (run.exists() or run.has_lost_record()):
            return run.path
    return None


def natural_order(name: str) -> list[str]:
    """Return a sort key that puts 2 before 10.

    Importing natsort for this would add about 20 ms to the start of every command.
    """
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def find_runs(path: Path) -> Iterator[RunFolder]:
    """Yield the runs at or under a folder, in natural order."""
    for folder, children, _ in os.walk(path):
        run = RunFolder(Path(folder))
        if run.exists() or run.has_lost_record():
            children.clear()
            yield run
        children[:] = sorted((c for c in children if not c.startswith(".")), key=natural_order)


def one_run(paths: list[Path]) -> RunFolder:
    """Return the single run that a command's paths name, or raise InputError."""
    refuse_checkpoints(paths)
    runs = [run for path in paths for run in find_runs(path)]
    if len(runs) == 1:
        return runs[0]
    if not paths:
        raise InputError("Name a run folder. `rlx status` lists them.")
    named = ", ".join(map(str, paths))
    if not runs:
        raise InputError(f"{named} holds no rlx run (no run.json). `rlx status` lists the runs.")
    raise InputError(f"{named} holds {len(runs)} runs. Name one, such as {runs[0].path}.")
