"""Mending the files of a run that were deleted, cut or saved by another program.

What is damaged is named and set aside. It is never overwritten.
"""

import contextlib
import json
import logging
import os
import shlex
import zipfile
from pathlib import Path

from rlx.config.schema import TrainConfig
from rlx.errors import InputError
from rlx.monitor.lines import UnreadableLog
from rlx.monitor.writer import MonitorWriter, monitor_lock
from rlx.runs.checkpoints import Checkpoint, checksum, list_checkpoints
from rlx.runs.evaluations import append_evaluation, read_evaluations
from rlx.runs.folder import MONITOR_SUFFIX, RunFolder
from rlx.runs.record import (
    LOST_LOG,
    DamagedRecord,
    RunRecord,
    note_incident,
    read_record,
    write_record,
)
from rlx.runs.recovery import spare_record
from rlx.runs.rewind import log_name
from rlx.system.console import short_path
from rlx.system.files import atomic_write, partial_path
from rlx.training.episode_log import monitor_layout

_LONGEST_ROW_BYTES = 1 << 16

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
    folders = run.checkpoints, run.replay, run.videos, run.set_aside, run.monitors, run.tensorboard
    files = run.lock_file, run.evaluations, run.incidents_file, *run.path.glob("*.log")
    logs = (path for each in (run.monitors, run.tensorboard, run.ranks) for path in each.rglob("*"))
    paths = [run.path, *folders, run.ranks, *files, *logs]
    return next((path for path in paths if path.exists() and not os.access(path, os.W_OK)), None)


def restore_record(run: RunFolder, planned: RunRecord | None = None) -> None:
    """Replace a damaged run.json with a checkpoint's copy, or else with the one `planned`."""
    try:
        read_record(run)
    except DamagedRecord:
        record = spare_record(run) or planned
        if record is None:
            raise
        check_writable(run)
        was = _set_aside(run, run.record_file)
        write_record(run, record)
        source = "the sweep's plan" if record is planned else "a checkpoint's copy"
        _report(run, "repair", record.timesteps, f"{was}. It is restored from {source}.")


def check_finished_run(run: RunFolder, config: TrainConfig) -> None:
    """Name what is damaged in a run that has nothing left to train, and mend what can be."""
    newest = next(reversed(list_checkpoints(run)), None)
    if newest is None or run.is_live() or _first_read_only(run):
        return
    if damage := newest.damage(with_replay=True):
        log.warning("Checkpoint %s of %s is damaged (%s).", newest.step, run.path, damage)
        return
    # A model.zip that is whole may be one that the user has put there.
    is_own = not zipfile.is_zipfile(run.model) or checksum(run.model) == checksum(newest.model)
    for source in newest.policy_files() if is_own else []:
        path = run.path / source.name
        if not path.exists() or checksum(path) != checksum(source):
            was = _set_aside(run, path)
            with atomic_write(path) as partial:
                partial.write_bytes(source.read_bytes())
            _report(run, "repair", newest.step, f"{was}. It is restored from the checkpoint.")
    if not any(each.kind == LOST_LOG for each in read_record(run).incidents):
        mend_logs(run, config, newest)


def mend_logs(run: RunFolder, config: TrainConfig, checkpoint: Checkpoint) -> dict[str, int]:
    """Make the logs fit to go on from a checkpoint. Returns the sizes of those written anew."""
    _restore_evaluations(run, checkpoint)
    mended = {}
    for name, size in checkpoint.manifest()["logs"].items():
        path, was = run.path / name, None
        if not path.exists():
            was = f"{name} is missing"
        elif name.endswith(MONITOR_SUFFIX) and not _is_as_written(path, size, checkpoint.step):
            was = _rewrite_monitor(run, config, path, checkpoint.step)
            mended[name] = path.stat().st_size
            if mended[name] >= size:
                log.info("%s. Its episodes are all kept.", was)
                continue
        elif path.stat().st_size < size:
            was = f"{name} is shorter than it was written"
        if was:
            what = "episodes" if name.endswith(MONITOR_SUFFIX) else "points of TensorBoard's curves"
            kind = LOST_LOG if name.endswith(MONITOR_SUFFIX) else "lost metrics"
            message = f"{was}. Some {what} up to step {checkpoint.step:,} are lost."
            _report(run, kind, checkpoint.step, message)
    return mended


def _restore_evaluations(run: RunFolder, checkpoint: Checkpoint) -> None:
    copies, present = checkpoint.evaluations(), read_evaluations(run)
    is_torn = run.evaluations.exists() and not run.evaluations.read_bytes().endswith(b"\n")
    if {each.step for each in copies} - {each.step for each in present} or (copies and is_torn):
        was = _set_aside(run, run.evaluations)
        for evaluation in copies:
            append_evaluation(run, evaluation)
        _report(run, "repair", checkpoint.step, f"{was}. It is restored from the checkpoint.")


def _is_as_written(path: Path, size: int, step: int) -> bool:
    """Whether cutting a Monitor file to `size` leaves its header, and whole rows up to `step`."""
    with open(path, "rb") as file:
        header, names = file.readline(_LONGEST_ROW_BYTES), file.readline(_LONGEST_ROW_BYTES)
        has_rows = size > file.tell()
        start = file.seek(max(size - _LONGEST_ROW_BYTES, 0))
        end = file.read(size - start)
    try:
        json.loads(header.decode().removeprefix("#"))
        last = end.split(b"\n")[-2].split(b",")
        is_too_late = has_rows and b"\n" in end[:-1] and int(last[3]) > step
    except (ValueError, IndexError):
        return False
    is_whole = len(end) == size - start and end.endswith(b"\n")
    return is_whole and names.startswith(b"r,l,t,step") and b"\r" not in names and not is_too_late


def _rewrite_monitor(run: RunFolder, config: TrainConfig, path: Path, step: int) -> str:
    """Keep whichever of its episodes up to `step` can be read."""
    from rlx.monitor.reader import read_monitor

    header, names = monitor_layout(config, read_record(run).started)
    try:
        sections = read_monitor(path).sections
    except UnreadableLog:
        sections = []
    draft = partial_path(path)
    with contextlib.closing(MonitorWriter(draft, header, names)) as writer:
        for columns in (each.columns for each in sections if "step" in each.columns.extras):
            extras = [
                columns.extras[name].to_pylist() if name in columns.extras else [""] * len(columns)
                for name in names
            ]
            rows = zip(columns.reward, columns.length, columns.seconds, *extras, strict=True)
            for reward, length, seconds, *cells in rows:
                if str(cells[0]).isdecimal() and int(cells[0]) <= step:
                    writer.write(reward, length, seconds, cells)
    monitor_lock(draft).unlink()
    was = _set_aside(run, path)
    draft.rename(path)
    return was


def _set_aside(run: RunFolder, path: Path) -> str:
    """Move a damaged file out of the way, and say what was wrong and where it went."""
    name = log_name(run, path)
    if not path.exists():
        return f"{name} was missing"
    # Under this name no reader of Monitor files picks it up.
    place = run.next_set_aside() / f"{path.name}.damaged"
    place.parent.mkdir(parents=True)
    path.rename(place)
    return f"{name} was not as rlx wrote it, and is set aside in {log_name(run, place.parent)}"


def _report(run: RunFolder, kind: str, step: int, message: str) -> None:
    log.warning("%s: %s", short_path(run.path), message)
    note_incident(run, kind, step, message)
