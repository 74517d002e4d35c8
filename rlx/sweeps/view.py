"""One view of a whole sweep: a line that is redrawn on a terminal, and plain lines elsewhere."""

import contextlib
import logging
import os
import sys
import time
from typing import NamedTuple

from tqdm import tqdm

from rlx.runs.folder import RunFolder
from rlx.system.console import short_path
from rlx.system.redaction import holds_secret, redacted

_BAR = "{percentage:3.0f}%|{bar:12}| {desc}"
_LEVELS = {"warning": logging.WARNING, "error": logging.ERROR}

log = logging.getLogger(__name__)


class Progress(NamedTuple):
    """How far a sweep is, apart from what its running jobs have done since they started."""

    counts: dict[str, int]  # by their words, in the order in which they are shown
    steps_left: float
    seconds_more: float = 0.0  # of work that is limited by time, and not by steps


class SweepView:
    """Shows what is done, running and failed, and the time left."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._steps_done = 0  # by the jobs that have ended
        self._status = ""
        self._bar = None
        if sys.stderr.isatty():
            self._bar = tqdm(total=1.0, bar_format=_BAR, dynamic_ncols=True, leave=False)

    @property
    def has_terminal(self) -> bool:
        """Whether it redraws a line, which the jobs' own output would tear."""
        return self._bar is not None

    def add_steps(self, steps: int) -> None:
        """Count those of a job that has ended."""
        self._steps_done += steps

    def show(self, progress: Progress, running_steps: int, detail: str) -> None:
        """Bring the line up to date."""
        done, seconds = self._steps_done + running_steps, time.monotonic() - self._started
        steps_left = max(progress.steps_left - running_steps, 0)
        left = seconds * steps_left / done + progress.seconds_more if done else None
        self._status = ", ".join(f"{count:,} {word}" for word, count in progress.counts.items())
        self._status += f"; {tqdm.format_interval(left)} left" if left else ""
        if self._bar is not None:
            self._bar.n = 0.0 if left is None else seconds / (seconds + left)
            self._bar.set_description_str(self._status + (f"; {detail}" if detail else ""))

    def note(self, text: str) -> None:
        """Say how a job ended."""
        log.info("%s", text if self.has_terminal else f"{text} [{self._status}]")

    def close(self) -> None:
        """Erase the line."""
        if self._bar is not None:
            self._bar.close()


class ConsoleLog:
    """What a job prints to its file. Warnings and errors are passed on, each once in a sweep."""

    def __init__(self, run: RunFolder, label: str, seen: set[str]) -> None:
        self._path, self._label, self._seen = run.console_log, label, seen
        self._read = self._path.stat().st_size if self._path.exists() else 0
        self.last_error = ""

    def redact(self) -> None:
        """Take out the secrets that the user's code has printed. Call it once the job has ended."""
        self.pass_on()
        with contextlib.suppress(OSError):
            printed = self._path.read_bytes()
            if holds_secret(printed):
                self._path.write_bytes(os.fsencode(redacted(os.fsdecode(printed))))
                self._read = self._path.stat().st_size

    def pass_on(self) -> None:
        """Read the lines that are new."""
        try:
            with open(self._path, "rb") as file:
                file.seek(self._read)
                lines = [line for line in file if line.endswith(b"\n")]
        except OSError:
            return
        self._read += sum(map(len, lines))
        for line in lines:
            level, _, message = line.decode(errors="replace").rstrip().partition(": ")
            if level == "error":
                self.last_error = message
            if level in _LEVELS and message not in self._seen:
                self._seen.add(message)
                more = f" See {short_path(self._path)}." * (level == "error")
                log.log(_LEVELS[level], "%s: %s%s", self._label, message, more)
