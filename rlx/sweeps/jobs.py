"""Running a sweep's jobs. Each is `rlx resume` in a process of its own, so no state leaks."""

import contextlib
import functools
import logging
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from rlx.config.hydra_command import HydraCommand
from rlx.config.schema import TrainConfig, parse_config
from rlx.config.secrets import held_variables
from rlx.errors import InputError
from rlx.launch.repair import restore_record
from rlx.launch.slurm import is_queued
from rlx.launch.starting import thread_variables
from rlx.runs.creation import create_run, new_record
from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.record import DamagedRecord, RunRecord, read_record, update_record
from rlx.runs.sweep import Job, SweepRecord, run_with_init
from rlx.sweeps.view import ConsoleLog, Progress, SweepView
from rlx.system.children import describe_exit, guarding_descendants, start_module
from rlx.system.console import JOB_LABEL_VARIABLE
from rlx.system.cores import SLOT_VARIABLE, cores_for_children
from rlx.system.fork_server import POLL_SECONDS, ForkServer
from rlx.system.signals import STOP_SIGNALS, StopRequest

if TYPE_CHECKING:
    from rlx.sweeps.hydra_sweep import HydraSweep

_VIEW_SECONDS = 0.5
# Between questions to SLURM about a job that is still to train, and about one that is exiting.
_SQUEUE_SECONDS, _SQUEUE_EXIT_SECONDS = 15.0, 1.0

log = logging.getLogger(__name__)


class Schedule(Protocol):
    """Decides which run trains next."""

    def next_run(self) -> RunFolder | None:
        """A run that is ready to start; None if there is none until another has ended."""

    def on_end(self, run: RunFolder, failure: str | None) -> str:
        """Take note that a run's job has ended, and return what to say of it."""

    def progress(self) -> Progress:
        """How far the sweep is."""


@contextlib.contextmanager
def job_server(config: TrainConfig, parallel: int) -> Iterator[ForkServer]:
    """The process from which jobs start. It and they end with the block, or with this process."""
    variables = thread_variables(config, parallel)
    with (
        guarding_descendants(),
        contextlib.closing(ForkServer("rlx.sweeps.preloading", variables)) as server,
    ):
        yield server


@contextlib.contextmanager
def holding(sweep: SweepFolder) -> Iterator[StopRequest]:
    """Lock a sweep, and take the stop signals as a request to save its jobs."""
    with sweep.lock(), StopRequest(may_exit=False).listening() as stop:
        yield stop


def prepare_run(sweep: SweepFolder, record: SweepRecord, job: Job) -> RunFolder:
    """Make a job's run if it has none, or restore its run.json if that is damaged."""
    run, config = RunFolder(sweep.path / job.folder), parse_config(job.config)
    # Folders are named by the time of day, so the day's belongs to the name.
    is_dated = re.fullmatch(r"\d{4}-\d\d-\d\d", sweep.path.parent.name)
    origin: dict[str, Any] = {
        "command": HydraCommand.of_line(record.command).repeating(job.overrides),
        "overrides": job.overrides,
        "working_dir": record.working_dir,
        "sweep": "/".join(sweep.path.parts[-2 if is_dated else -1 :]),
    }
    if not run.exists() and not run.monitors.exists() and not run.checkpoints.exists():
        sibling = run_with_init(sweep, record, config)
        fill = functools.partial(_copy_init, sibling) if sibling else None
        create_run(run, config, **origin, fill=fill)
    try:
        read_record(run)
    except DamagedRecord:
        restore_record(run, new_record(config, **origin))
    return run


def _copy_init(sibling: RunFolder, run: RunFolder, record: RunRecord) -> None:
    shutil.copytree(sibling.init.path, run.init.path, dirs_exist_ok=True)
    if theirs := readable_record(sibling):
        record.init_weights, record.origin = theirs.init_weights, theirs.origin


def readable_record(run: RunFolder) -> RunRecord | None:
    """A run's record. No job's damage is to stop another."""
    try:
        return read_record(run)
    except InputError:
        return None


def is_taken(run: RunFolder) -> bool:
    """Whether a process is training a run, or SLURM has a job for it."""
    record = readable_record(run)
    return run.is_live() or is_queued(record.slurm_job if record else None, if_unknown=True)


def failure_of(run: RunFolder, code: int) -> str | None:
    """How a job's process failed, which its record then says too. A stop is no failure."""
    # A second stop signal, as SLURM sends, may meet a job that has saved and is exiting.
    if code == 0 or code > 128 or -code in STOP_SIGNALS:
        return None
    record = readable_record(run)
    if record and not run.is_live() and record.state not in ("finished", "paused"):
        update_record(run, state="failed")
    return describe_exit(code)


class JobRunner:
    """Runs what a schedule gives it on this machine, some jobs at a time."""

    def __init__(
        self,
        sweep: SweepFolder,
        record: SweepRecord,
        server: ForkServer,
        words: Sequence[str] = (),
        hydra: "HydraSweep | None" = None,
    ) -> None:
        """`words` go to each `rlx resume`."""
        self._sweep, self._server, self._words, self._hydra = sweep, server, words, hydra
        self._parallel, self._search = record.parallel, record.search
        self._running: list[_RunningJob] = []
        self._warnings: set[str] = set()

    def run(self, schedule: Schedule, stop: StopRequest) -> None:
        """Return when the schedule has no more, or a stop has come and the jobs have saved."""
        with contextlib.closing(SweepView()) as view:
            try:
                self._fill(schedule, view, stop)
                while self._running and not stop.signal:
                    self._collect(schedule, view, stop)
                    self._fill(schedule, view, stop)
            finally:
                self._save_running_jobs()

    def _fill(self, schedule: Schedule, view: SweepView, stop: StopRequest) -> None:
        while len(self._running) < self._parallel and not stop.signal:
            if (run := schedule.next_run()) is None:
                return
            # A trial of rlx tune starts many times, and would bury the search's own lines.
            is_quiet = view.has_terminal or bool(self._search and not self._search.sweeper)
            self._running.append(self._start(run, is_quiet))

    def _start(self, run: RunFolder, is_quiet: bool) -> "_RunningJob":
        name = run.path.relative_to(self._sweep.path).as_posix()
        console = ConsoleLog(run, f"Job {name}", self._warnings) if is_quiet else None
        job = _RunningJob(run, name, console, follows_slurm=self._search is not None)
        if self._search and is_taken(run):
            return job
        taken = {each.slot for each in self._running}
        job.slot = next(slot for slot in range(self._parallel) if slot not in taken)
        variables = cores_for_children(self._parallel) | {SLOT_VARIABLE: str(job.slot)}
        variables |= held_variables()
        if not is_quiet:
            log.info("Job %s: %s", name, " ".join(job.record.overrides if job.record else []))
            variables |= {JOB_LABEL_VARIABLE: f"[job {name}] "} if self._parallel > 1 else {}
        own, folder = self._hydra.on_job_start(run) if self._hydra else ({}, None)
        job.starting.enter_context(run.starting())
        arguments, output = (
            ["resume", run.path, *self._words],
            run.console_log if is_quiet else None,
        )
        if own or folder:
            # Libraries read their variables as they are loaded, so a fork would miss these.
            file = output and job.starting.enter_context(open(output, "ab"))  # noqa: SIM115
            job.process = start_module(
                "rlx", arguments, variables | own, cwd=folder, stdout=file, stderr=file
            )
        else:
            job.process = self._server.start_module("rlx", arguments, variables, output)
        return job

    def _collect(self, schedule: Schedule, view: SweepView, stop: StopRequest) -> None:
        """Wait until a job ends or the view is due."""
        deadline = time.monotonic() + _VIEW_SECONDS
        while not (ended := [job for job in self._running if job.has_ended()]):
            if time.monotonic() > deadline:
                break
            time.sleep(POLL_SECONDS)
        for job in self._running:
            job.refresh()
        # The terminal's Ctrl-C reaches the jobs too, and is no failure of theirs.
        for job in [] if stop.signal else ended:
            self._running.remove(job)
            failure = failure_of(job.run, job.wait())
            if failure:
                log.error("Job %s %s. The others go on.", job.name, failure)
            if self._hydra:
                self._hydra.on_job_end(job.run)
            cause = job.console.last_error if failure and job.console else ""
            note = schedule.on_end(job.run, cause or failure)
            view.add_steps(job.new_steps)
            self._show(schedule, view)
            view.note(note)
        self._show(schedule, view)

    def _show(self, schedule: Schedule, view: SweepView) -> None:
        steps = sum(job.new_steps for job in self._running)
        view.show(schedule.progress(), steps, "; ".join(map(str, self._running)))

    def _save_running_jobs(self) -> None:
        for job in self._running:
            if job.process:
                job.process.terminate()
        for job in self._running:
            job.wait()
            job.refresh()


class _RunningJob:
    """A job's process, and for a search also the SLURM job that this submits."""

    def __init__(
        self, run: RunFolder, name: str, console: ConsoleLog | None, *, follows_slurm: bool
    ) -> None:
        self.run, self.name, self.console = run, name, console
        self.process: Any = None  # None for a run that was going already
        self.slot: int | None = None
        self.starting = contextlib.ExitStack()
        self.record = readable_record(run)
        self._first_step = self.record.timesteps if self.record else 0
        self._follows_slurm, self._asked = follows_slurm, 0.0

    def __str__(self) -> str:
        if not self.record or self.record.score is None:
            return f"job {self.name} starts"
        part = min(self.record.timesteps / self.record.total_timesteps, 1)
        return f"job {self.name} at {part:.0%}, score {self.record.score:.4g}"

    @property
    def new_steps(self) -> int:
        """Those that it has taken since this start."""
        return max(self.record.timesteps - self._first_step, 0) if self.record else 0

    def refresh(self) -> None:
        """Read what it has written."""
        self.record = readable_record(self.run) or self.record
        if self.console:
            self.console.pass_on()

    def has_ended(self) -> bool:
        """Whether nothing trains the run any more, or is about to."""
        if self.process and self.process.poll() is None:
            return False
        self.starting.close()
        if not self._follows_slurm:
            return True
        is_exiting = self.record and self.record.state in ("finished", "paused", "failed")
        if (
            time.monotonic() - self._asked
            < (_SQUEUE_SECONDS, _SQUEUE_EXIT_SECONDS)[bool(is_exiting)]
        ):
            return False
        self._asked = time.monotonic()
        return not is_taken(self.run)

    def wait(self) -> int:
        """The exit code of its process."""
        with self.starting:
            code = int(self.process.wait()) if self.process else 0
        if self.console:
            self.console.redact()
        return code
