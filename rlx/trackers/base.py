"""What a tracker implements."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlx.config.secrets import masked
from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.record import RunRecord
from rlx.runs.scalars import Point
from rlx.system.redaction import redact
from rlx.trackers.identity import History, origin_id, sweep_start


def without_login(text: str) -> str:
    """A text without known secrets, and without the logins of the addresses in it."""
    text = re.sub(r"://\S*@", "://", redact(text))
    return re.sub(r"(?i)\b(password|passwd|pwd|token)(=|%3D)[^\s&]+", r"\1=***", text)


class Tracker(ABC):
    """A connection to one run in a tracker, which it finds again after any crash."""

    # It cannot add to what it has written, so it gets the whole run whenever training stops.
    writes_once = False

    def __init__(self, run: RunFolder, record: RunRecord, settings: Any) -> None:
        self.run, self.record, self.settings = run, record, settings
        self.origin_id = origin_id(record)
        # A job may lie deeper in its sweep, as the fresh seeds of a search do.
        sweeps = (each for each in run.path.parents if SweepFolder(each).exists())
        self.sweep_folder = next(sweeps, run.path.parent)
        as_job = f"{record.sweep}/{run.path.relative_to(self.sweep_folder)}"
        self.name: str = record.config.get("name") or (as_job if record.sweep else run.path.name)
        self.tags: list[str] = record.config.get("tags", [])
        # An older run has its secrets written out.
        self.config = masked(
            {key: value for key, value in record.config.items() if key != "logger"}
        )
        self.config.get("algo", {}).pop("user_keys", None)
        # The digests of the videos and models that the tracker has, oldest first.
        self.uploads: list[str] = []

    def sweep_start(self) -> float:
        """When the run's sweep began; or the run itself, if it has been taken out of its sweep."""
        sweep = SweepFolder(self.sweep_folder)
        is_in_sweep = sweep.exists() or sweep.has_lost_record()
        return sweep_start(sweep) if is_in_sweep else self.record.started

    @abstractmethod
    def connect(self, history: History) -> None:
        """Find the run that `history` continues, or make one. Learn what it has already."""

    @abstractmethod
    def send_points(self, points: Sequence[Point]) -> None:
        """Send those of the points that the tracker does not have. Their steps rise."""

    @abstractmethod
    def send_video(self, video: Path) -> None:
        """Send a video, in place of any of the same name."""

    @abstractmethod
    def send_model(self, files: Sequence[Path]) -> None:
        """Send the files of the final policy."""

    @abstractmethod
    def close(self, state: str) -> str:
        """Record the state and the `uploads`, wait for all to arrive, and say where the run is."""

    def disconnect(self) -> None:  # noqa: B027
        """Let go of the run, whether it was closed or an error came first."""
