"""Sending a run's folder to its trackers: by `rlx sync`, or in the background while it trains.

A tracker cannot delete a point, so it gets only the points that no resume will rewind.
"""

import contextlib
import dataclasses
import hashlib
import importlib.util
import io
import logging
import math
import os
import shlex
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rlx.config.schema import TRACKERS, TrainConfig
from rlx.config.secrets import masked, revealed
from rlx.config.words import masked_command, masked_word
from rlx.errors import InputError, RlxError
from rlx.runs.checkpoints import list_checkpoints
from rlx.runs.folder import RunFolder
from rlx.runs.logs import Point, event_files, log_name, merged, read_events
from rlx.runs.record import RunState
from rlx.runs.run import Run
from rlx.system import locks
from rlx.system.children import Channel, Child, ChildFailed
from rlx.system.console import short_path
from rlx.system.signals import StopRequest
from rlx.system.user_code import import_object
from rlx.trackers.base import History, Tracker, start_session, without_login

_POLL_SECONDS = 0.5
_RETRY_SECONDS = 60.0
# After a stop signal the user is waiting, or SLURM is about to kill the job.
_WAIT_AFTER_STOP_SECONDS = 5.0

log = logging.getLogger(__name__)


def check_installed(names: Iterable[str]) -> None:
    """Raise InputError unless the packages of these trackers are installed."""
    for name in names:
        if not importlib.util.find_spec(name):
            raise InputError(f"logger={name} needs another package: pip install 'rlx[{name}]'")


def summarize_error(error: BaseException) -> str:
    """Return a library's error as one line. A long one keeps its end, which has the cause."""
    text = " ".join(without_login(str(error)).split()) or type(error).__name__
    return (text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}").rstrip(".")


class Mirror(contextlib.AbstractContextManager["Mirror"]):
    """Keeps one tracker up to date with one run. After an error, a new Mirror can continue."""

    def __init__(self, run: Run, name: str, keys: dict[str, Any]) -> None:
        check_installed([name])
        entry, self._run = TRACKERS[name], run
        tracker_class = import_object(entry.tracker_class, "logger")
        settings = entry.config(**revealed(keys, f"logger.{name}"))
        self.tracker: Tracker[Any] = tracker_class(run, settings)
        self._offsets: dict[Path, int] = {}  # how far each event file has been read
        self._held_back: list[Point] = []
        self._sent_videos: set[Path] = set()
        self._is_connected = False
        run.trackers.mkdir(exist_ok=True)
        busy = f"{run.path} is being sent to {name} already, by its training or by rlx sync."
        self._lock = locks.acquire(run.trackers / f".{name}.lock", busy, patience=2)

    def __exit__(self, *exception: object) -> None:
        try:
            self.tracker.disconnect()
        finally:
            self._lock.release()

    def update(self, state: RunState = RunState.RUNNING) -> None:
        """Send the points and videos that the newest checkpoint covers, or all if finished."""
        if not self._is_connected:
            self.tracker.connect(History(self._run))
            self._is_connected = True
        log_sizes, step_limit = self._safe_limits(state)
        points = self._held_back
        for path in event_files(self._run):
            end = None if log_sizes is None else log_sizes.get(log_name(self._run, path), 0)
            for point, offset in read_events(path, self._offsets.get(path, 0), end):
                points.append(point)
                self._offsets[path] = offset
        points = merged(points)
        self._held_back = [point for point in points if point.step >= step_limit]
        self.tracker.send_points([point for point in points if point.step < step_limit])
        for video in self._run.finished_videos():
            if int(video.stem) <= step_limit and video not in self._sent_videos:
                self._upload([video], lambda files: self.tracker.send_video(files[0]))
                self._sent_videos.add(video)

    def finish(self, state: RunState) -> str:
        """Send the rest of a run that is not training, and return its address in the tracker."""
        self.update(state)
        if state == RunState.FINISHED:
            with tempfile.TemporaryDirectory() as scratch:
                files = [*self._run.policy_files(), self._masked_record(Path(scratch))]
                self._upload(files, self.tracker.send_model)
        return self.tracker.close(state)

    def _safe_limits(self, state: RunState) -> tuple[dict[str, int] | None, float]:
        """Return how many bytes of each log are final (None: all), and the first unsafe step."""
        if state == RunState.FINISHED:
            return None, math.inf
        checkpoints = list_checkpoints(self._run)
        log_sizes = checkpoints[-1].facts().get("logs", {}) if checkpoints else {}
        if not log_sizes:
            return {}, 0
        # A resume may still evaluate at the checkpoint's own step, and W&B accepts a step only
        # once. A paused run has already had that evaluation.
        step = checkpoints[-1].step
        return log_sizes, step + 1 if state == RunState.PAUSED else step

    def _masked_record(self, folder: Path) -> Path:
        """Write a copy of run.json without secrets into `folder`, and return its path."""
        record = self._run.record
        masked_record = dataclasses.replace(
            record,
            config=masked(record.config),
            command=masked_command(record.command),
            overrides=list(map(masked_word, record.overrides)),
        )
        copy = Run(folder, masked_record)
        copy.save()
        return copy.record_file

    def _upload(self, files: Sequence[Path], send: Callable[[Sequence[Path]], None]) -> None:
        """Call `send(files)`, unless the tracker already has files with these contents."""
        contents = hashlib.sha256()
        for path in files:
            with open(path, "rb") as file:
                contents.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
        if (digest := contents.hexdigest()[:8]) not in self.tracker.uploads:
            send(files)
            self.tracker.uploads.append(digest)


@contextlib.contextmanager
def mirror_in_background(run: RunFolder, config: TrainConfig, stop: StopRequest) -> Iterator[None]:
    """Send a run to its trackers while it trains. Any failure costs only a warning.

    The run must be recorded as running, and the block must record how it ended.
    """
    with contextlib.ExitStack() as stack:
        senders = []
        for name, keys in config.logger.items():
            try:
                sender = _Sender(run, name, keys["timeout"])
            except OSError as error:
                log.warning("Nothing is sent to %s; training is not affected. %s", name, error)
            else:
                senders.append(stack.enter_context(contextlib.closing(sender)))
        yield
        end_of_training = time.monotonic()
        if run.exists():
            for sender in senders:
                sender.wait(end_of_training, stop)


class _Sent(NamedTuple):
    address: str


class _Failed(NamedTuple):
    reason: str


class _Sender:
    """The child process that sends to one tracker, and a thread that reads its reports."""

    def __init__(self, run: RunFolder, name: str, timeout: float) -> None:
        self._run, self._name, self._timeout = run, name, timeout
        self._address: str | None = None
        run.trackers.mkdir(exist_ok=True)
        start_session(run)
        self._child = Child.start(
            _send_while_training, run.path.absolute(), name, output=run.trackers / f"{name}.log"
        )
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def wait(self, end_of_training: float, stop: StopRequest) -> None:
        """Give the child a limited time to send the rest, and log the outcome."""
        self._listener.join(1.0)
        if self._listener.is_alive() and stop.signal is None:
            log.info("The run is saved. Waiting up to %g s for %s.", self._timeout, self._name)
        while self._listener.is_alive():
            limit = min(self._timeout, _WAIT_AFTER_STOP_SECONDS) if stop.signal else self._timeout
            if time.monotonic() - end_of_training > limit:
                break
            self._listener.join(0.1)
        if self._address:
            log.info("Sent to %s: %s", self._name, self._address)
        else:
            log.warning(
                "%s %s, and lacks part of this run. Send it with: rlx sync %s",
                self._name,
                "did not answer in time" if self._listener.is_alive() else "failed",
                shlex.quote(short_path(self._run.path)),
            )

    def close(self) -> None:
        """Kill the child, however far it has got."""
        self._child.kill()
        self._listener.join()
        self._child.stop()

    def _listen(self) -> None:
        has_warned = False
        try:
            while True:
                report = self._child.receive()
                if isinstance(report, _Sent):
                    self._address = report.address
                elif not has_warned:
                    has_warned = True
                    log.warning("%s: %s. Training is not affected.", self._name, report.reason)
        except (ChildFailed, RlxError) as error:
            if not self._address:
                ending = without_login(str(error))
                log.info("Sending to %s ended: %s", self._name, ending, extra={"file_only": True})


def _send_while_training(parent: Channel, path: Path, name: str) -> None:
    """Mirror the run until it stops. After an error, try again for as long as the run trains."""
    stderr = open(sys.stderr.fileno(), "wb", closefd=False)  # noqa: SIM115
    sys.stdout = sys.stderr = _LoginFilter(stderr, errors="backslashreplace", line_buffering=True)
    os.nice(5)
    run = Run.open(path)
    while True:
        was_training = _is_training(run)
        try:
            with Mirror(run, name, run.record.config["logger"][name]) as mirror:
                while _is_training(run):
                    if not mirror.tracker.writes_once:
                        mirror.update()
                    time.sleep(_POLL_SECONDS)
                was_training = False
                parent.send(_Sent(mirror.finish(run.record.state)))
        except Exception as error:
            parent.send(_Failed(summarize_error(error)))
        if not was_training:
            # A normal exit could wait for a library's threads, and those for a server.
            os._exit(0)
        retry_time = time.monotonic() + _RETRY_SECONDS
        while _is_training(run) and time.monotonic() < retry_time:
            time.sleep(_POLL_SECONDS)


def _is_training(run: Run) -> bool:
    return run.reload().record.state == RunState.RUNNING


class _LoginFilter(io.TextIOWrapper):
    """A stream that removes logins. A tracker's own messages may repeat its address."""

    def write(self, text: str) -> int:
        super().write(without_login(text))
        return len(text)
