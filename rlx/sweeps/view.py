"""What the user sees of a running sweep: a progress line, and the jobs' warnings and errors."""

import contextlib
import enum
import logging
import os
import re
import sys
import time
from typing import NamedTuple

from tqdm import tqdm

from rlx.runs.folder import RunFolder
from rlx.system.console import NOTEBOOK_COLUMNS, in_notebook, short_path
from rlx.system.redaction import holds_secret, redact

_BAR_FORMAT = "{percentage:3.0f}%|{bar:12}| {desc}"

log = logging.getLogger(__name__)


class JobState(enum.StrEnum):
    """The states by which the progress line counts jobs."""

    DONE = "done"
    PAUSED = "paused"
    RUNNING = "running"
    FAILED = "failed"
    WAITING = "waiting"


class Progress(NamedTuple):
    """How far a sweep is."""

    counts: dict[JobState, int]  # in the order in which they are shown
    steps_left: float  # includes the steps that running jobs have taken since they started
    seconds_left: float = 0.0  # further work that is limited by time, and not by steps


class SweepView:
    """Shows the job counts and the time left: as a bar where one can be drawn, or in log lines."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._steps_of_ended_jobs = 0
        self._status = ""
        self._bar = None
        if sys.stderr.isatty():
            self._bar = tqdm(total=1.0, bar_format=_BAR_FORMAT, dynamic_ncols=True, leave=False)
        elif in_notebook():
            self._bar = tqdm(total=1.0, bar_format=_BAR_FORMAT, ncols=NOTEBOOK_COLUMNS, leave=False)

    @property
    def has_bar(self) -> bool:
        """Whether a bar is drawn. The jobs must then not print, or they would break it up."""
        return self._bar is not None

    def add_steps(self, steps: int) -> None:
        """Count the steps of a job that has ended."""
        self._steps_of_ended_jobs += steps

    def update(self, progress: Progress, running_steps: int, running_jobs: str) -> None:
        """Update the status. `running_steps` and `running_jobs` describe the jobs that run now."""
        steps_done = self._steps_of_ended_jobs + running_steps
        elapsed, time_left = time.monotonic() - self._started, None
        if steps_done:
            steps_left = max(progress.steps_left - running_steps, 0)
            time_left = elapsed * steps_left / steps_done + progress.seconds_left
        self._status = ", ".join(f"{count:,} {state}" for state, count in progress.counts.items())
        if time_left:
            self._status += f"; {tqdm.format_interval(time_left)} left"
        if self._bar is not None:
            self._bar.n = 0.0 if time_left is None else elapsed / (elapsed + time_left)
            self._bar.set_description_str("; ".join(filter(None, [self._status, running_jobs])))

    def log_job_end(self, text: str) -> None:
        """Log how a job ended. Without a bar, the status follows on the same line."""
        log.info("%s", text if self.has_bar else f"{text} [{self._status}]")

    def close(self) -> None:
        """Erase the bar."""
        if self._bar is not None:
            self._bar.close()


class ConsoleLog:
    """Follows a job's console.log, and repeats the warnings and errors in it to the user."""

    def __init__(self, run: RunFolder, label: str, shown: set[str]) -> None:
        """`shown` is shared by all jobs, so that a sweep shows each message only once."""
        self._path, self._label, self._shown = run.console_log, label, shown
        self._offset = self._path.stat().st_size if self._path.exists() else 0
        self.last_error = ""

    def forward_new_lines(self) -> None:
        """Log the warnings and errors that the job has printed since the last call."""
        try:
            with open(self._path, "rb") as file:
                file.seek(self._offset)
                lines = [line for line in file if line.endswith(b"\n")]
        except OSError:
            return
        self._offset += sum(map(len, lines))
        for line in lines:
            level, _, message = line.decode(errors="replace").rstrip().partition(": ")
            if level == "error":
                self.last_error = message
            # The same warning has other scores and steps in each job.
            kind = re.sub(r"-?\d[\d,.]*", "", message) if level == "warning" else message
            if level not in ("warning", "error") or kind in self._shown:
                continue
            self._shown.add(kind)
            if level == "error":
                log.error("%s: %s See %s.", self._label, message, short_path(self._path))
            else:
                log.warning("%s: %s", self._label, message)

    def remove_secrets(self) -> None:
        """Remove any secrets that the user's code has printed. The job must have ended."""
        self.forward_new_lines()
        with contextlib.suppress(OSError):
            printed = self._path.read_bytes()
            if holds_secret(printed):
                self._path.write_bytes(os.fsencode(redact(os.fsdecode(printed))))
                self._offset = self._path.stat().st_size
