"""Which run in a tracker belongs to a folder, wherever the folder has been moved or copied."""

import contextlib
import hashlib
import json
import uuid

from filelock import FileLock

from rlx.errors import InputError
from rlx.runs.folder import RunFolder, SweepFolder, find_runs
from rlx.runs.record import RunRecord, read_record
from rlx.runs.scalars import event_files, read_points
from rlx.system.files import atomic_write

_SESSIONS, _OFFLINE_ID, _SWEEP_START = "sessions", "offline-id.json", ".tracked-since"


def digest(text: str) -> str:
    """A short name for a text, which any tracker takes as an id."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def origin_id(record: RunRecord) -> str:
    """An id that a run shares with its copies, and not with its forks."""
    return digest(f"{record.started!r} {record.command}")


def start_session(run: RunFolder) -> None:
    """Name the stretch of training that is about to begin in this folder, and in no copy of it."""
    with open(run.trackers / _SESSIONS, "a") as file:
        file.write(f"\n{uuid.uuid4().hex}")


class History:
    """What tells a folder from a copy that has trained on separately."""

    def __init__(self, run: RunFolder) -> None:
        path = run.trackers / _SESSIONS
        self._sessions = path.read_text(errors="replace").split() if path.exists() else []
        self._times = {point.step: point.time for point in read_points(run)}
        # A tracker's run carries this name for as long as the folder is sending to it.
        self.session = self._sessions[-1] if self._sessions else ""

    def continues(self, session: str | None, last_point: tuple[int, float] | None) -> bool:
        """Whether the folder may add to a tracker's run.

        No other copy's `session` may be sending to that run, and the step and the time of its
        `last_point` must be those of a point in this folder.
        """
        if session and session not in self._sessions:
            return False
        if last_point is None:
            return True
        step, time = last_point
        return abs(self._times.get(step, 0.0) - time) < 0.002  # MLflow keeps milliseconds


def offline_id(run: RunFolder, record: RunRecord) -> str:
    """A run's id where no server can be asked. A copy gets its own once it has trained."""
    path, logs = run.trackers / _OFFLINE_ID, [each.name for each in event_files(run)]
    # Moving a folder keeps its inode, and copying it does not.
    inode, origin = run.path.stat().st_ino, origin_id(record)
    run_id = digest(f"{origin} {logs[-1]}") if len(logs) > 1 else origin
    with contextlib.suppress(OSError, ValueError, KeyError):
        known = json.loads(path.read_bytes())
        if known["logs"] == logs:
            return str(known["id"])
        if known["inode"] == inode:
            run_id = known["id"]
    with atomic_write(path) as partial:
        partial.write_text(json.dumps({"id": run_id, "inode": inode, "logs": logs}))
    return run_id


def sweep_start(sweep: SweepFolder) -> float:
    """When a sweep's first job started, which tells sweeps of one name apart."""
    path = sweep.path / _SWEEP_START
    with FileLock(path.with_suffix(".lock")):
        with contextlib.suppress(OSError, ValueError):
            return float(path.read_text())
        starts = []
        for run in find_runs(sweep.path):
            with contextlib.suppress(InputError):
                starts.append(read_record(run).started)
        # It is kept, since that job's folder may be deleted.
        with atomic_write(path) as partial:
            partial.write_text(repr(min(starts)))
        return min(starts)
