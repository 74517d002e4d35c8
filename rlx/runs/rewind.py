"""Taking a run's logs back to a checkpoint. What came after is set aside, never deleted."""

import filecmp
import os
import shutil
from pathlib import Path

from rlx.runs.checkpoints import Checkpoint, list_checkpoints
from rlx.runs.folder import MONITOR_SUFFIX, RunFolder
from rlx.system.files import PARTIAL_PREFIX, atomic_write


def log_name(run: RunFolder, path: Path) -> str:
    """A log's key in a manifest. It is relative, so that the run can be moved."""
    return path.relative_to(run.path).as_posix()


def rewind(run: RunFolder, checkpoint: Checkpoint | None, mended: dict[str, int]) -> Path | None:
    """Rewind to `checkpoint`, or to the very start. Returns where the rest went, if anywhere.

    `mended` has the sizes of the logs that have been written anew since the checkpoint.
    """
    sizes = checkpoint.manifest()["logs"] | mended if checkpoint else {}
    step = checkpoint.step if checkpoint else -1
    aside = run.next_set_aside()
    _keep_only_copy_of_policy(run, aside)
    for later in list_checkpoints(run):
        if later.step > step:
            _move(later.path, aside / log_name(run, later.path))
    for video in run.finished_videos():
        if int(video.stem) > step:
            _move(video, aside / log_name(run, video))
    logs = [*run.monitors.glob(f"*{MONITOR_SUFFIX}"), *run.tensorboard.rglob("events.*")]
    for path in logs:
        # Under these names no reader of Monitor files or of events picks them up.
        name = log_name(run, path).replace(MONITOR_SUFFIX, ".csv").replace("tfevents", "cut")
        _cut(path, sizes.get(log_name(run, path), 0), aside / name)
    if run.evaluations.exists():
        _cut(run.evaluations, evaluations_size(run, step), aside / run.evaluations.name)
    for folder in run.path, run.videos, run.replay, run.ranks:
        for leftover in folder.glob(f"{PARTIAL_PREFIX}*"):
            shutil.rmtree(leftover) if leftover.is_dir() else leftover.unlink()
    return aside if aside.exists() else None


def _keep_only_copy_of_policy(run: RunFolder, aside: Path) -> None:
    """The next stop replaces model.zip, so one that no checkpoint holds is copied aside."""
    files = run.policy_files()

    def holds(checkpoint: Checkpoint, path: Path) -> bool:
        twin = checkpoint.path / path.name
        return twin.exists() and filecmp.cmp(path, twin, shallow=False)

    if files and not any(all(holds(c, path) for path in files) for c in list_checkpoints(run)):
        aside.mkdir(parents=True)
        for path in files:
            with atomic_write(aside / path.name) as partial:
                shutil.copyfile(path, partial)


def evaluations_size(run: RunFolder, step: int) -> int:
    """The size that evaluations.csv had at a step."""
    size = 0
    for line in run.evaluations.read_bytes().splitlines(keepends=True):
        first = line.partition(b",")[0]
        if not line.endswith(b"\n") or (first.isdigit() and int(first) > step):
            break
        size += len(line)
    return size


def _cut(path: Path, size: int, destination: Path) -> None:
    present = path.stat().st_size
    if size == 0:
        _move(path, destination)
    elif present > size:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "rb") as source, atomic_write(destination) as partial:
            source.seek(size)
            with open(partial, "wb") as tail:
                shutil.copyfileobj(source, tail)
        os.truncate(path, size)


def _move(path: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    path.rename(destination)
