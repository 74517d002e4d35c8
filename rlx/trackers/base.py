"""The interface of a tracker, and how a run's folder is matched with a run in the tracker.

A folder can be moved or copied, and a copy can train on by itself. A moved folder must continue
its run in the tracker, and a copy that has trained must get a new one.
"""

import contextlib
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Generic, TypeVar

from filelock import FileLock

from rlx.config.schema import TrackerConfig
from rlx.config.secrets import masked
from rlx.errors import InputError
from rlx.runs.folder import RunFolder, SweepFolder, find_runs
from rlx.runs.logs import Point, read_points
from rlx.runs.record import RunState
from rlx.runs.run import Run
from rlx.system.files import atomic_write
from rlx.system.redaction import redact
from rlx.system.user_code import digest

_SESSIONS_FILE = "sessions"
_SWEEP_START_FILE = ".tracked-since"

Settings = TypeVar("Settings", bound=TrackerConfig)


class Tracker(ABC, Generic[Settings]):
    """A connection to one run in a tracker. After a crash, a new connection finds the same run."""

    # True if the tracker cannot add to what it has written. It then gets the whole run each time
    # that training stops.
    writes_once = False

    def __init__(self, run: Run, settings: Settings) -> None:
        self.run, self.settings = run, settings
        record = run.record
        # A run shares this id with its copies, but not with its forks.
        self.origin_id = digest(f"{record.started!r} {record.command}")
        # A job may lie several folders deep in its sweep, as the fresh seeds of a search do.
        sweeps = (folder for folder in run.path.parents if SweepFolder(folder).exists())
        self.sweep_folder = next(sweeps, run.path.parent)
        job_name = f"{record.sweep}/{run.path.relative_to(self.sweep_folder)}"
        self.name: str = record.config.get("name") or (job_name if record.sweep else run.path.name)
        self.tags: list[str] = record.config.get("tags", [])
        # Masking is a second defence: a record normally holds references in place of secrets.
        self.config = masked(record.config)
        self.config.pop("logger", None)
        self.config.get("algo", {}).pop("user_keys", None)
        # The digests of the videos and models that the tracker has, oldest first.
        self.uploads: list[str] = []

    @abstractmethod
    def connect(self, history: "History") -> None:
        """Open the tracker's run that `history` continues, or create one. Set `uploads`."""

    @abstractmethod
    def send_points(self, points: Sequence[Point]) -> None:
        """Send the points that the tracker does not have yet. They are sorted by step."""

    @abstractmethod
    def send_video(self, video: Path) -> None:
        """Send a video, replacing any with the same name."""

    @abstractmethod
    def send_model(self, files: Sequence[Path]) -> None:
        """Send the files of the final policy."""

    @abstractmethod
    def close(self, state: RunState) -> str:
        """Store `state` and `uploads`, wait for everything to arrive, and return the address."""

    def disconnect(self) -> None:
        """Release the tracker's run. This is called after `close`, and also after an error."""

    def sweep_start(self) -> float:
        """Return when the sweep's first job started, which tells sweeps with one name apart.

        For a job that has been taken out of its sweep, this is the job's own start.
        """
        sweep = SweepFolder(self.sweep_folder)
        if not sweep.exists() and not sweep.has_lost_record():
            return self.run.record.started
        path = sweep.path / _SWEEP_START_FILE
        with FileLock(path.with_suffix(".lock")):
            with contextlib.suppress(OSError, ValueError):
                return float(path.read_text())
            starts = []
            for job in find_runs(sweep.path):
                with contextlib.suppress(InputError):
                    starts.append(Run.open(job.path).record.started)
            # The time is stored, because the first job's folder may be deleted later.
            with atomic_write(path) as partial:
                partial.write_text(repr(min(starts)))
            return min(starts)


class History:
    """A folder's sessions and points, which tell it from a copy that has trained separately.

    A session is one stretch of training. While a folder is sending, the tracker's run is marked
    with its latest session.
    """

    def __init__(self, run: RunFolder) -> None:
        path = run.trackers / _SESSIONS_FILE
        self._sessions = path.read_text(errors="replace").split() if path.exists() else []
        self._time_by_step = {point.step: point.time for point in read_points(run)}
        self.session = self._sessions[-1] if self._sessions else ""

    def continues(self, session: str | None, last_point: tuple[int, float] | None) -> bool:
        """Return True if this folder may add to a tracker's run.

        :param session: The session that the tracker's run is marked with. It must be this folder's.
        :param last_point: The step and time of that run's last point. This folder must have it.
        """
        if session and session not in self._sessions:
            return False
        if last_point is None:
            return True
        step, time = last_point
        return abs(self._time_by_step.get(step, 0.0) - time) < 0.002  # MLflow keeps milliseconds.


def start_session(run: RunFolder) -> None:
    """Give the stretch of training that is about to begin an id that no copy of the folder has."""
    with open(run.trackers / _SESSIONS_FILE, "a") as file:
        file.write(f"\n{uuid.uuid4().hex}")


def without_login(text: str) -> str:
    """Return `text` without known secrets, and without the logins of any addresses in it."""
    text = re.sub(r"://\S*@", "://", redact(text))
    return re.sub(r"(?i)\b(password|passwd|pwd|token)(=|%3D)[^\s&]+", r"\1=***", text)
