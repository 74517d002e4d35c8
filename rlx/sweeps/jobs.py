"""Running a sweep's jobs on this machine.

A job is `rlx resume` on a prepared folder, in a process of its own. So a crash of one job stops no
other, and no state leaks between jobs.
"""

import contextlib
import functools
import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from rlx.config.schema import TrainConfig
from rlx.config.secrets import held_variables
from rlx.config.words import Command
from rlx.launch.creation import create_run, new_record
from rlx.launch.repair import restore_record
from rlx.launch.slurm import cancel, is_queued
from rlx.launch.start import thread_variables
from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.record import DamagedRecord, RunRecord, RunState
from rlx.runs.run import Run
from rlx.runs.sweep import Job, SweepRecord, run_with_init
from rlx.sweeps.planning import job_config, stored_factory
from rlx.sweeps.view import ConsoleLog, Progress, SweepView
from rlx.system.children import Child, describe_exit, kill_descendants_on_exit
from rlx.system.console import JOB_LABEL_VARIABLE
from rlx.system.fork_server import POLL_SECONDS, ForkServer
from rlx.system.resources import SLOT_VARIABLE, core_share_variables
from rlx.system.signals import STOP_SIGNALS, StopRequest

if TYPE_CHECKING:
    from rlx.sweeps.hydra_sweep import HydraSweep

_VIEW_SECONDS = 0.5
# How often SLURM is asked about a job that is training, and about one that is about to exit.
_SQUEUE_SECONDS = 15.0
_SQUEUE_EXIT_SECONDS = 1.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Failure:
    """How a job failed."""

    message: str
    was_killed: bool = False  # by a signal, before it could report an error


class Schedule(Protocol):
    """Decides which run trains next: a `Grid`, or a `SearchSchedule`."""

    def next_run(self) -> RunFolder | None:
        """Return a run that is ready to start, or None if there is none until a job ends."""

    def on_end(self, run: RunFolder, failure: Failure | None) -> str:
        """Record that a run's job has ended, and return a sentence that tells the user so."""

    def progress(self) -> Progress:
        """Return how far the sweep is."""

    def is_out_of_time(self) -> bool:
        """Return True if the jobs that are running have to stop now."""


@contextlib.contextmanager
def job_server(config: TrainConfig, parallel: int) -> Iterator[ForkServer]:
    """Start the process that jobs are forked from. It and the jobs end with the block."""
    variables = thread_variables(config, parallel)
    with (
        kill_descendants_on_exit(),
        contextlib.closing(ForkServer("rlx.sweeps.preloading", variables)) as server,
    ):
        yield server


@contextlib.contextmanager
def locked_sweep(sweep: SweepFolder) -> Iterator[StopRequest]:
    """Lock a sweep, and turn the stop signals into a request to save its jobs."""
    with sweep.lock(), StopRequest(may_exit=False).listening() as stop:
        yield stop


def prepare_run(sweep: SweepFolder, record: SweepRecord, job: Job) -> Run:
    """Open a job's run. Create it if it is missing, and restore its run.json if that is damaged."""
    folder, config = RunFolder(sweep.path / job.folder), job_config(job, stored_factory(sweep))

    def planned_record() -> RunRecord:
        command = Command.of_line(record.command).repeating(job.overrides)
        return new_record(
            config,
            command,
            job.overrides,
            record.working_dir,
            sweep=sweep.name,
            python_code=record.python_code,
            python_modules=record.python_modules,
        )

    if not (folder.exists() or folder.monitors.exists() or folder.checkpoints.exists()):
        sibling = run_with_init(sweep, record, config)
        fill = functools.partial(_copy_init, sibling) if sibling else None
        return create_run(folder, config, planned_record(), fill)
    try:
        return Run.open(folder.path)
    except DamagedRecord:
        return restore_record(folder, planned_record())


def _copy_init(sibling: RunFolder, run: Run) -> None:
    """Give a new run the copy of the `init=` policy that an earlier job has."""
    shutil.copytree(sibling.init.path, run.init.path, dirs_exist_ok=True)
    if source := Run.try_open(sibling.path):
        run.record.init_weights = source.record.init_weights
        run.record.origin = source.record.origin


def is_taken(folder: RunFolder) -> bool:
    """Return True if a process is training the run, or SLURM has a job for it."""
    run = Run.try_open(folder.path)
    return folder.is_live() or is_queued(run.record.slurm_job if run else None, if_unknown=True)


def check_exit(folder: RunFolder, name: str, code: int) -> Failure | None:
    """If a job's exit code is a failure, log it and mark the run as failed. A stop is not one."""
    # A second stop signal, as SLURM sends, may hit a job that has saved and is exiting.
    if code == 0 or code > 128 or -code in STOP_SIGNALS:
        return None
    run = Run.try_open(folder.path)
    if run and not run.is_live() and run.record.state not in (RunState.FINISHED, RunState.PAUSED):
        run.update(state=RunState.FAILED)
    log.error("Job %s %s. The others go on.", name, describe_exit(code))
    return Failure(describe_exit(code), was_killed=code < 0)


class JobRunner:
    """Runs the jobs that a schedule hands out, `record.parallel` at a time."""

    def __init__(
        self,
        sweep: SweepFolder,
        record: SweepRecord,
        server: ForkServer,
        overrides: Sequence[str] = (),
        hydra: "HydraSweep | None" = None,
    ) -> None:
        """`overrides` are passed to each job's `rlx resume`. Only a new sweep has `hydra`."""
        self._sweep, self._server, self._overrides, self._hydra = sweep, server, overrides, hydra
        self._parallel = record.parallel
        self._is_search = record.search is not None
        self._running: list[_RunningJob] = []
        self._shown_messages: set[str] = set()

    def run(self, schedule: Schedule, stop: StopRequest) -> None:
        """Run jobs until the schedule has no more or no time, or a stop is requested."""
        with contextlib.closing(SweepView()) as view:
            try:
                self._start_jobs(schedule, view, stop)
                while self._running and not stop.signal and not schedule.is_out_of_time():
                    ended = self._wait_for_jobs()
                    # Ctrl-C reaches the jobs too, and must not count as their failure.
                    if not stop.signal:
                        for job in ended:
                            self._finish(job, schedule, view)
                    self._update_view(schedule, view)
                    self._start_jobs(schedule, view, stop)
            finally:
                self._stop_running_jobs()
        if schedule.is_out_of_time():
            for job in self._running:
                job.cancel_on_slurm()

    def _start_jobs(self, schedule: Schedule, view: SweepView, stop: StopRequest) -> None:
        while len(self._running) < self._parallel and not stop.signal:
            if (run := schedule.next_run()) is None:
                return
            name = run.path.relative_to(self._sweep.path).as_posix()
            # A trial starts once for each rung, and its output would bury the search's own lines.
            is_quiet = view.has_bar or self._is_search
            console = ConsoleLog(run, f"Job {name}", self._shown_messages) if is_quiet else None
            job = _RunningJob(run, name, console, waits_for_slurm=self._is_search)
            # A resumed search may find a trial that is still training, and then only watches it.
            if not (self._is_search and is_taken(run)):
                self._start_process(job)
            self._running.append(job)

    def _start_process(self, job: "_RunningJob") -> None:
        used_slots = {other.slot for other in self._running}
        job.slot = next(slot for slot in range(self._parallel) if slot not in used_slots)
        variables = core_share_variables(self._parallel) | held_variables()
        variables[SLOT_VARIABLE] = str(job.slot)
        if not job.console:
            log.info("Job %s: %s", job.name, " ".join(job.record.overrides if job.record else []))
            if self._parallel > 1:
                variables[JOB_LABEL_VARIABLE] = f"[job {job.name}] "
        own_variables, cwd = self._hydra.on_job_start(job.folder) if self._hydra else ({}, None)
        job.marked_as_starting.enter_context(job.folder.starting())
        job.child = Child.start_command(
            ["resume", job.folder.path, *self._overrides],
            variables=variables | own_variables,
            output=job.folder.console_log if job.console else None,
            cwd=cwd,
            # Libraries read their variables as they are imported, so a fork would miss the job's.
            server=None if own_variables or cwd else self._server,
        )

    def _wait_for_jobs(self) -> list["_RunningJob"]:
        """Wait until a job ends or the view is due, and return the jobs that have ended."""
        deadline = time.monotonic() + _VIEW_SECONDS
        while not (ended := [job for job in self._running if job.has_ended()]):
            if time.monotonic() > deadline:
                break
            time.sleep(POLL_SECONDS)
        for job in self._running:
            job.refresh()
        return ended

    def _finish(self, job: "_RunningJob", schedule: Schedule, view: SweepView) -> None:
        self._running.remove(job)
        failure = check_exit(job.folder, job.name, job.wait())
        if failure and job.console and job.console.last_error:
            failure = Failure(job.console.last_error)
        if self._hydra:
            self._hydra.on_job_end(job.folder)
        sentence = schedule.on_end(job.folder, failure)
        view.add_steps(job.new_steps)
        self._update_view(schedule, view)
        view.log_job_end(sentence)

    def _update_view(self, schedule: Schedule, view: SweepView) -> None:
        steps = sum(job.new_steps for job in self._running)
        view.update(schedule.progress(), steps, "; ".join(map(str, self._running)))

    def _stop_running_jobs(self) -> None:
        """Ask the jobs to save, and wait until they have."""
        for job in self._running:
            if job.child:
                job.child.terminate()
        for job in self._running:
            job.wait()
            job.refresh()


class _RunningJob:
    """A job's process. With `waits_for_slurm`, also the SLURM job that the process submits."""

    def __init__(
        self, folder: RunFolder, name: str, console: ConsoleLog | None, *, waits_for_slurm: bool
    ) -> None:
        self.folder, self.name, self.console = folder, name, console
        self.child: Child | None = None  # None for a run that was training already
        self.slot: int | None = None  # which share of the cores and GPUs the job has
        self.marked_as_starting = contextlib.ExitStack()
        self.record: RunRecord | None = None  # the last readable one
        self.refresh()
        self._first_step = self.record.timesteps if self.record else 0
        self._waits_for_slurm = waits_for_slurm
        self._asked_slurm_at = 0.0

    def __str__(self) -> str:
        if not self.record or self.record.score is None:
            return f"job {self.name} starts"
        fraction = min(self.record.timesteps / self.record.total_timesteps, 1)
        return f"job {self.name} at {fraction:.0%}, score {self.record.score:.4g}"

    @property
    def new_steps(self) -> int:
        """The steps that the run has taken since this job started."""
        return max(self.record.timesteps - self._first_step, 0) if self.record else 0

    def refresh(self) -> None:
        """Read the job's record and its new output."""
        if run := Run.try_open(self.folder.path):
            self.record = run.record
        if self.console:
            self.console.forward_new_lines()

    def has_ended(self) -> bool:
        """Return True if nothing is training the run any more, or is queued to."""
        if self.child and self.child.poll() is None:
            return False
        self.marked_as_starting.close()
        if not self._waits_for_slurm:
            return True
        end_states = RunState.FINISHED, RunState.PAUSED, RunState.FAILED
        is_exiting = self.record is not None and self.record.state in end_states
        interval = _SQUEUE_EXIT_SECONDS if is_exiting else _SQUEUE_SECONDS
        if time.monotonic() - self._asked_slurm_at < interval:
            return False
        self._asked_slurm_at = time.monotonic()
        return not is_taken(self.folder)

    def cancel_on_slurm(self) -> None:
        """Cancel the SLURM job that was submitted for the run, if there is one."""
        run = Run.try_open(self.folder.path)
        # Any other run records the job that the whole search runs in.
        if run and run.record.slurm_job and run.config.hardware.launcher == "slurm":
            cancel(run.record.slurm_job)

    def wait(self) -> int:
        """Wait for the job's process, and return its exit code."""
        with self.marked_as_starting:
            code = self.child.wait() if self.child else 0
        if self.console:
            self.console.remove_secrets()
        return code
