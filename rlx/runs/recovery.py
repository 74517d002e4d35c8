"""Bringing a run's folder back in line with a checkpoint.

A run logs ahead of its last checkpoint. A resume therefore rewinds the logs, and recomputes the
progress in run.json from what is left. Whatever a rewind removes is set aside, never deleted.
"""

import dataclasses
import filecmp
import os
import shutil
from pathlib import Path
from typing import Any

from rlx.runs.checkpoints import Checkpoint, list_checkpoints
from rlx.runs.folder import MONITOR_SUFFIX, RunFolder
from rlx.runs.logs import Evaluation, evaluations_size, log_name, read_evaluations, read_recent
from rlx.runs.record import RunRecord, RunState
from rlx.runs.run import Run, read_incidents
from rlx.system.files import PARTIAL_PREFIX, atomic_write


def progress_on_disk(run: Run) -> dict[str, Any]:
    """Return the progress fields of run.json, as the checkpoints and the logs show them."""
    checkpoints = list_checkpoints(run)
    recent, evaluation = read_recent(run, run.record.scored_after), last_evaluation(run)
    return {
        "timesteps": checkpoints[-1].step if checkpoints else 0,
        "elapsed": checkpoints[-1].facts().get("elapsed", 0.0) if checkpoints else 0.0,
        "episodes": recent.episodes,
        "score": recent.score,
        "evaluation": evaluation.mean if evaluation else None,
        "success_rate": recent.success_rate,
        "evaluation_success_rate": evaluation.success_rate if evaluation else None,
    }


def last_evaluation(run: Run) -> Evaluation | None:
    """Return the run's last evaluation, unless its settings have changed since."""
    since = run.record.evaluated_after
    own = [evaluation for evaluation in read_evaluations(run) if evaluation.step > since]
    return own[-1] if own else None


def recover_record(run: RunFolder) -> RunRecord | None:
    """Rebuild a lost record from the newest checkpoint's copy. Return None if there is no copy."""
    for checkpoint in reversed(list_checkpoints(run)):
        if record := checkpoint.read_record():
            reason = checkpoint.facts().get("finish_reason")
            is_done = run.model.exists() and (reason or checkpoint.step >= record.total_timesteps)
            return dataclasses.replace(
                record,
                state=RunState.FINISHED if is_done else RunState.INTERRUPTED,
                finish_reason=reason,
                incidents=read_incidents(run) or record.incidents,
                **progress_on_disk(Run(run.path, record)),
            )
    return None


def rewind(run: RunFolder, checkpoint: Checkpoint | None, rewritten: dict[str, int]) -> Path | None:
    """Rewind the logs, videos and checkpoints to `checkpoint`, or to the start if it is None.

    `rewritten` has the sizes of the logs that were repaired since the checkpoint recorded theirs.
    Returns the folder that holds what was set aside, or None if nothing was.
    """
    sizes = checkpoint.manifest()["logs"] | rewritten if checkpoint else {}
    step = checkpoint.step if checkpoint else -1
    aside = run.next_set_aside()
    _back_up_policy(run, aside)
    later = [c.path for c in list_checkpoints(run) if c.step > step]
    later += [video for video in run.finished_videos() if int(video.stem) > step]
    if run.final_scores.exists():  # They are about a policy that is no longer the final one.
        later.append(run.final_scores)
    for path in later:
        _move(path, aside / log_name(run, path))
    for path in [*run.monitors.glob(f"*{MONITOR_SUFFIX}"), *run.tensorboard.rglob("events.*")]:
        name = log_name(run, path)
        # Readers of Monitor files and of events must not find the part that is set aside.
        disguised = name.replace(MONITOR_SUFFIX, ".csv").replace("tfevents", "cut")
        _truncate(path, sizes.get(name, 0), aside / disguised)
    if run.evaluations.exists():
        _truncate(run.evaluations, evaluations_size(run, step), aside / run.evaluations.name)
    _delete_partial_files(run)
    return aside if aside.exists() else None


def _back_up_policy(run: RunFolder, aside: Path) -> None:
    """Copy model.zip aside if no checkpoint holds it, because the next stop will replace it."""
    files = run.policy_files()

    def has_copy(checkpoint: Checkpoint, path: Path) -> bool:
        copy = checkpoint.path / path.name
        return copy.exists() and filecmp.cmp(path, copy, shallow=False)

    if files and not any(all(has_copy(c, path) for path in files) for c in list_checkpoints(run)):
        aside.mkdir(parents=True)
        for path in files:
            with atomic_write(aside / path.name) as partial:
                shutil.copyfile(path, partial)


def _truncate(path: Path, size: int, tail_path: Path) -> None:
    """Shorten a file to `size` bytes, after saving the rest as `tail_path`."""
    if size == 0:
        _move(path, tail_path)
    elif path.stat().st_size > size:
        tail_path.parent.mkdir(parents=True, exist_ok=True)
        with (
            open(path, "rb") as source,
            atomic_write(tail_path) as partial,
            open(partial, "wb") as tail,
        ):
            source.seek(size)
            shutil.copyfileobj(source, tail)
        os.truncate(path, size)


def _move(path: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    path.rename(destination)


def _delete_partial_files(run: RunFolder) -> None:
    """Delete the temporary files of writers that were killed."""
    for folder in run.path, run.videos, run.replay, run.ranks:
        for path in folder.glob(f"{PARTIAL_PREFIX}*"):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
