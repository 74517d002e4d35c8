"""Repairing a run's files after they were deleted, truncated or saved by another program.

A damaged file is never overwritten. It is moved to set-aside/, and the repair becomes an incident.
"""

import contextlib
import json
import logging
import os
import shlex
import shutil
import zipfile
from pathlib import Path

from rlx.config.schema import TrainConfig
from rlx.errors import InputError
from rlx.launch.late_scores import add_final_scores
from rlx.monitor.lines import UnreadableLog
from rlx.monitor.writer import MonitorWriter, monitor_lock
from rlx.runs.checkpoints import Checkpoint, checksum, list_checkpoints
from rlx.runs.folder import MONITOR_SUFFIX, RunFolder
from rlx.runs.logs import append_evaluation, log_name, monitor_layout, read_evaluations
from rlx.runs.record import DamagedRecord, IncidentKind, RunRecord
from rlx.runs.recovery import recover_record
from rlx.runs.run import Run
from rlx.system.console import short_path
from rlx.system.files import atomic_write, partial_path

_MAX_ROW_BYTES = 1 << 16

log = logging.getLogger(__name__)


def check_writable(run: RunFolder) -> None:
    """Raise unless rlx may write to a run's folder, and to each file that it appends to."""
    if path := _first_read_only(run):
        folder = shlex.quote(short_path(run.path))
        raise InputError(
            f"Cannot write to {short_path(path)}: it is read-only, and nothing was changed. Make "
            f"the run, or a copy of it, writable: chmod -R u+w {folder}\n"
            f"Or go on in a new folder, with the same keys after: rlx fork {folder}"
        )


def _first_read_only(run: RunFolder) -> Path | None:
    log_folders = run.monitors, run.tensorboard, run.ranks
    paths = [run.path, run.checkpoints, run.replay, run.videos, run.set_aside, *log_folders]
    paths += [run.lock_file, run.evaluations, run.incidents_file, *run.path.glob("*.log")]
    paths += [path for folder in log_folders for path in folder.rglob("*")]
    return next((path for path in paths if path.exists() and not os.access(path, os.W_OK)), None)


def restore_record(folder: RunFolder, planned: RunRecord | None = None) -> Run:
    """Open a run. A damaged run.json is restored from a checkpoint, or else from `planned`."""
    try:
        return Run.open(folder.path)
    except DamagedRecord:
        record = recover_record(folder) or planned
        if record is None:
            raise
    check_writable(folder)
    problem, run = _set_aside(folder, folder.record_file), Run(folder.path, record)
    run.save()
    source = "the sweep's plan" if record is planned else "a checkpoint's copy"
    _report(run, IncidentKind.REPAIR, record.timesteps, f"{problem}. It is restored from {source}.")
    return run


def resume_finished(run: Run, config: TrainConfig) -> None:
    """Do all that a resume can do for a finished run: repair it, score it and label it."""
    _repair_finished(run, config)
    if not (run.is_live() or _first_read_only(run)):
        add_final_scores(run, config)
    if (config.name, config.tags) != (run.config.name, run.config.tags):
        check_writable(run)
        with run.lock():
            labels = {"name": config.name, "tags": config.tags}
            run.update(config=run.reload().record.config | labels)
        log.info("%s has its new name and tags.", short_path(run.path))
    if config.logger != run.config.logger:
        log.warning("logger= has no effect on a finished run. rlx sync takes the same keys.")


def _repair_finished(run: Run, config: TrainConfig) -> None:
    checkpoints = list_checkpoints(run)
    if not checkpoints or run.is_live() or _first_read_only(run):
        return
    newest = checkpoints[-1]
    if damage := newest.damage(with_replay=True):
        log.warning("Checkpoint %s of %s is damaged (%s).", newest.step, run.path, damage)
        return
    _restore_policy(run, newest)
    # Without a new checkpoint, a loss that was reported before would be found again.
    if not any(incident.kind is IncidentKind.LOST_EPISODES for incident in run.record.incidents):
        repair_logs(run, config, newest)


def _restore_policy(run: Run, checkpoint: Checkpoint) -> None:
    """Restore model.zip and the files beside it, unless the user has put another model there."""
    if zipfile.is_zipfile(run.model) and checksum(run.model) != checksum(checkpoint.model):
        return
    for source in checkpoint.policy_files():
        path = run.path / source.name
        if not path.exists() or checksum(path) != checksum(source):
            problem = _set_aside(run, path)
            with atomic_write(path) as partial:
                shutil.copyfile(source, partial)
            _report_restored(run, checkpoint, problem)


def repair_logs(run: Run, config: TrainConfig, checkpoint: Checkpoint) -> dict[str, int]:
    """Make the logs fit to continue from a checkpoint. Return the sizes of the rewritten ones."""
    _restore_evaluations(run, checkpoint)
    step, new_sizes = checkpoint.step, {}
    for name, size in checkpoint.manifest()["logs"].items():
        path, is_monitor = run.path / name, name.endswith(MONITOR_SUFFIX)
        if not path.exists():
            problem = f"{name} is missing"
        elif is_monitor and not _is_as_written(path, size, step):
            problem = _rewrite_monitor(run, config, path, step)
            new_sizes[name] = path.stat().st_size
            if new_sizes[name] >= size:
                log.info("%s. Its episodes are all kept.", problem)
                continue
        elif path.stat().st_size < size:
            problem = f"{name} is shorter than it was written"
        else:
            continue
        kind = IncidentKind.LOST_EPISODES if is_monitor else IncidentKind.LOST_METRICS
        lost = "episodes" if is_monitor else "points of TensorBoard's curves"
        _report(run, kind, step, f"{problem}. Some {lost} up to step {step:,} are lost.")
    return new_sizes


def _restore_evaluations(run: Run, checkpoint: Checkpoint) -> None:
    copies = checkpoint.evaluations()
    missing_steps = {copy.step for copy in copies} - {row.step for row in read_evaluations(run)}
    is_truncated = run.evaluations.exists() and not run.evaluations.read_bytes().endswith(b"\n")
    if missing_steps or (copies and is_truncated):
        problem = _set_aside(run, run.evaluations)
        for evaluation in copies:
            append_evaluation(run, evaluation)
        _report_restored(run, checkpoint, problem)


def _is_as_written(path: Path, size: int, step: int) -> bool:
    """Return whether the first `size` bytes of a Monitor file are its header and rows to `step`."""
    with open(path, "rb") as file:
        header, columns = file.readline(_MAX_ROW_BYTES), file.readline(_MAX_ROW_BYTES)
        has_rows = size > file.tell()
        start = file.seek(max(size - _MAX_ROW_BYTES, 0))
        tail = file.read(size - start)
    try:
        json.loads(header.decode().removeprefix("#"))
        last_row = tail.split(b"\n")[-2].split(b",")
        if has_rows and b"\n" in tail[:-1] and int(last_row[3]) > step:
            return False
    except (ValueError, IndexError):
        return False
    ends_on_row = len(tail) == size - start and tail.endswith(b"\n")
    return ends_on_row and columns.startswith(b"r,l,t,step") and b"\r" not in columns


def _rewrite_monitor(run: Run, config: TrainConfig, path: Path, step: int) -> str:
    """Rewrite a Monitor file with its readable episodes up to `step`, and describe the problem."""
    from rlx.monitor.reader import read_monitor  # pyarrow would cost every run 20 MB.

    header, names = monitor_layout(config, run.record.started)
    try:
        sections = read_monitor(path).sections
    except UnreadableLog:
        sections = []
    draft = partial_path(path)
    with contextlib.closing(MonitorWriter(draft, header, names)) as writer:
        for columns in (s.columns for s in sections if "step" in s.columns.extras):
            extras = [
                columns.extras[name].to_pylist() if name in columns.extras else [""] * len(columns)
                for name in names
            ]
            rows = zip(columns.reward, columns.length, columns.seconds, *extras, strict=True)
            for reward, length, seconds, end_step, *cells in rows:
                if str(end_step).isdecimal() and int(end_step) <= step:
                    writer.write(reward, length, seconds, [end_step, *cells])
    monitor_lock(draft).unlink()
    problem = _set_aside(run, path)
    draft.rename(path)
    return problem


def _set_aside(run: RunFolder, path: Path) -> str:
    """Move a damaged file out of the way. Return what was wrong, and where the file went."""
    name = log_name(run, path)
    if not path.exists():
        return f"{name} was missing"
    # With this suffix, no reader of Monitor files picks it up.
    place = run.next_set_aside() / f"{path.name}.damaged"
    place.parent.mkdir(parents=True)
    path.rename(place)
    return f"{name} was not as rlx wrote it, and is set aside in {log_name(run, place.parent)}"


def _report_restored(run: Run, checkpoint: Checkpoint, problem: str) -> None:
    message = f"{problem}. It is restored from the checkpoint."
    _report(run, IncidentKind.REPAIR, checkpoint.step, message)


def _report(run: Run, kind: IncidentKind, step: int, message: str) -> None:
    log.warning("%s: %s", short_path(run.path), message)
    run.note(kind, step, message)
