"""The jobs of a sweep. Each is `rlx resume` in a process of its own, so no state leaks."""

import contextlib
import logging
import re
import shlex
import signal
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import psutil

from rlx.config.hydra_command import HydraCommand
from rlx.errors import InputError
from rlx.launch.ending import resume_command
from rlx.launch.run_table import run_rows, run_table
from rlx.launch.slurm import is_queued
from rlx.runs.folder import RunFolder, SweepFolder, find_runs
from rlx.runs.record import read_record, update_record
from rlx.runs.sweep import SweepRecord, unstarted_jobs
from rlx.system.children import describe_exit, guarding_descendants, start_module
from rlx.system.console import JOB_LABEL_VARIABLE, announce, short_path
from rlx.system.cores import cores_for_children
from rlx.system.signals import handle_stop_signals

_JOB_WORDS = ["-m", "rlx", "resume"]

log = logging.getLogger(__name__)


class SweepStopped(BaseException):
    """A signal has stopped the sweep. Hydra would take an Exception for one job's failure."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


def origin_of_job(sweep: SweepFolder, record: SweepRecord, overrides: list[str]) -> dict[str, Any]:
    """The fields of a job's record that say where it comes from."""
    command = HydraCommand.parse(shlex.split(record.command)[2:]).repeating(overrides)
    # Folders are named by the time of day, so the day's belongs to the name.
    is_dated = re.fullmatch(r"\d{4}-\d\d-\d\d", sweep.path.parent.name)
    name = "/".join(sweep.path.parts[-2 if is_dated else -1 :])
    origin = {"command": command, "overrides": overrides, "working_dir": record.working_dir}
    return origin | {"sweep": name}


def run_job(sweep: SweepFolder, run: RunFolder, parallel: int, overrides: list[str]) -> int:
    """Train one prepared run in a process of its own, and return that one's exit code."""
    if sweep.stop_marker.exists():
        return 0
    log.info("Job %s: %s", run.path.name, " ".join(read_record(run).overrides))
    variables = cores_for_children(parallel)
    if parallel > 1:
        variables[JOB_LABEL_VARIABLE] = f"[job {run.path.name}] "
    with run.starting():
        code = start_module("rlx", ["resume", run.path, *overrides], variables).wait()
    if code != 0 and code < 128 and not sweep.stop_marker.exists():
        log.error("Job %s %s. The others go on.", run.path.name, describe_exit(code))
        with contextlib.suppress(InputError):
            if not run.is_live() and read_record(run).state != "finished":
                update_record(run, state="failed")
    return code


def save_running_jobs() -> None:
    """Ask the jobs among this process's descendants to save, and wait until they have."""
    while jobs := [each for each in psutil.Process().children(recursive=True) if _is_job(each)]:
        for job in jobs:
            with contextlib.suppress(psutil.Error):
                job.terminate()
        time.sleep(0.1)


def conduct(sweep: SweepFolder, work: Callable[[], None]) -> int:
    """Do `work`, which runs the sweep's jobs, then show how they ended."""
    lock = sweep.lock()
    stopped = 0
    try:
        sweep.stop_marker.unlink(missing_ok=True)
        with guarding_descendants(), _stopping_on_signals(sweep):
            work()
    except SweepStopped as stop:
        stopped = stop.exit_code
    finally:
        sweep.stop_marker.unlink(missing_ok=True)
        lock.release()
    runs, unstarted = list(find_runs(sweep.path)), list(unstarted_jobs(sweep))
    announce(run_table(run_rows(runs, unstarted)))
    if unstarted or not all(map(_is_finished_or_queued, runs)):
        announce(f"Continue with: {resume_command(sweep)}")
        return stopped or 1
    announce(f"Next: rlx report {shlex.quote(short_path(sweep.path))}")
    return stopped


def _is_finished_or_queued(run: RunFolder) -> bool:
    try:
        record = read_record(run)
    except InputError:
        return False
    return record.state == "finished" or is_queued(record.slurm_job)


@contextlib.contextmanager
def _stopping_on_signals(sweep: SweepFolder) -> Iterator[None]:
    def stop(number: int, frame: FrameType | None) -> None:
        handle_stop_signals(signal.SIG_IGN)
        sweep.stop_marker.touch()
        save_running_jobs()
        raise SweepStopped(number)

    handle_stop_signals(stop)
    yield


def _is_job(process: psutil.Process) -> bool:
    try:
        return bool(process.cmdline()[2:5] == _JOB_WORDS)
    except psutil.Error:
        return False
