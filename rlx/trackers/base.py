"""What a tracker implements."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.record import RunRecord
from rlx.runs.scalars import Point


class Tracker(ABC):
    """A connection to one run in a tracker, which it finds again after any crash."""

    # It cannot add to what it has written, so it gets the whole run whenever training stops.
    writes_once = False

    def __init__(self, run: RunFolder, record: RunRecord, settings: Any) -> None:
        self.run, self.record, self.settings = run, record, settings
        # The same wherever the folder is moved, and another for a fork.
        origin = f"{record.started!r} {record.command}".encode(errors="backslashreplace")
        self.run_id = hashlib.sha256(origin).hexdigest()[:16]
        # A job may lie deeper in its sweep, as the fresh seeds of a search do.
        sweeps = (each for each in run.path.parents if SweepFolder(each).exists())
        self.sweep_folder = next(sweeps, run.path.parent)
        as_job = f"{record.sweep}/{run.path.relative_to(self.sweep_folder)}"
        self.name: str = record.config.get("name") or (as_job if record.sweep else run.path.name)
        self.tags: list[str] = record.config.get("tags", [])
        # A tracker's address may hold a password.
        self.config = {key: value for key, value in record.config.items() if key != "logger"}

    @abstractmethod
    def connect(self) -> None:
        """Find or make the run, send its settings, and learn how far its curves have got."""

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
        """Record the run's state, wait for all to arrive, and return where the run now is."""
