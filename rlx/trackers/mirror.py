"""Sending a run's folder to a tracker. Only what no resume will take back is sent."""

import contextlib
import dataclasses
import hashlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from rlx.config.overrides import masked_command, masked_word
from rlx.config.secrets import masked, revealed
from rlx.config.trackers import TRACKERS
from rlx.errors import InputError
from rlx.runs.checkpoints import list_checkpoints
from rlx.runs.folder import RunFolder
from rlx.runs.record import read_record, write_record
from rlx.runs.rewind import log_name
from rlx.runs.scalars import Point, event_files, merged, read_events
from rlx.system import locks
from rlx.system.user_code import import_object
from rlx.trackers.base import Tracker, without_login
from rlx.trackers.identity import History


def check_installed(names: Iterable[str]) -> None:
    """Raise unless the trackers' packages are there."""
    for name in names:
        if not importlib.util.find_spec(name):
            raise InputError(f"logger={name} needs another package: pip install 'rlx[{name}]'")


class Mirror(contextlib.AbstractContextManager["Mirror"]):
    """Keeps one tracker up with one run. After an error, a new one goes on where it left off."""

    def __init__(self, run: RunFolder, name: str, keys: dict[str, Any]) -> None:
        check_installed([name])
        entry, self._run = TRACKERS[name], run
        tracker_class = import_object(entry.tracker_class, "logger")
        settings = entry.config(**revealed(keys, f"logger.{name}"))
        self.tracker: Tracker = tracker_class(run, read_record(run), settings)
        self._offsets: dict[Path, int] = {}
        self._held_back: list[Point] = []
        self._videos: set[Path] = set()
        self._is_connected = False
        run.trackers.mkdir(exist_ok=True)
        busy = f"{run.path} is being sent to {name} already, by its training or by rlx sync."
        self._lock = locks.acquire(run.trackers / f".{name}.lock", busy, patience=2)

    def __exit__(self, *_: object) -> None:
        try:
            self.tracker.disconnect()
        finally:
            self._lock.release()

    def update(self, state: str = "running") -> None:
        """Send what the newest checkpoint covers, or all that there is of a finished run."""
        if not self._is_connected:
            self.tracker.connect(History(self._run))
            self._is_connected = True
        saved = list_checkpoints(self._run)[-1:]
        sizes = saved[0].facts().get("logs", {}) if saved else {}
        is_whole = state == "finished"
        # A resume may still evaluate at the checkpoint's own step, and W&B takes a step only once.
        # A paused run has had that evaluation.
        covered = saved[0].step + (state == "paused") if sizes else 0
        limit = float("inf") if is_whole else covered
        points = self._held_back
        for path in event_files(self._run):
            end = None if is_whole else sizes.get(log_name(self._run, path), 0)
            for point, offset in read_events(path, self._offsets.get(path, 0), end):
                points.append(point)
                self._offsets[path] = offset
        points = merged(points)
        self._held_back = [point for point in points if point.step >= limit]
        self.tracker.send_points([point for point in points if point.step < limit])
        for video in self._run.finished_videos():
            if int(video.stem) <= limit and video not in self._videos:
                self._upload([video], lambda files: self.tracker.send_video(files[0]))
                self._videos.add(video)

    def finish(self, state: str) -> str:
        """Send the rest of a run that is not training, and return where the tracker has it."""
        self.update(state)
        if state == "finished":
            with tempfile.TemporaryDirectory() as scratch:
                files = [*self._run.policy_files(), self._record_to_send(Path(scratch))]
                self._upload(files, self.tracker.send_model)
        return self.tracker.close(state)

    def _record_to_send(self, folder: Path) -> Path:
        """A copy of run.json, without any secret that an older run has written out."""
        record, copy = read_record(self._run), RunFolder(folder)
        shown = dataclasses.replace(
            record,
            config=masked(record.config),
            command=masked_command(record.command),
            overrides=list(map(masked_word, record.overrides)),
        )
        write_record(copy, shown)
        return copy.record

    def _upload(self, files: Sequence[Path], send: Callable[[Sequence[Path]], None]) -> None:
        """Send files, unless the tracker has them as they are."""
        contents = hashlib.sha256()
        for path in files:
            with open(path, "rb") as file:
                contents.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
        if (digest := contents.hexdigest()[:8]) not in self.tracker.uploads:
            send(files)
            self.tracker.uploads.append(digest)


def brief(error: BaseException) -> str:
    """A library's error in one line. Of a long one the end is kept too, which has the cause."""
    text = " ".join(without_login(str(error)).split()) or type(error).__name__
    return (text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}").rstrip(".")
