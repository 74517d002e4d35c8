"""`rlx train -m`: a job for each combination of some lists, all checked before the first trains."""

import itertools
import logging
import math
import os
import shlex
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rlx.analysis.text import marked_cut
from rlx.config.composition import Composer
from rlx.config.hydra_command import HydraCommand
from rlx.config.limits import MOST_JOBS
from rlx.config.overrides import concealed_word
from rlx.config.schema import parse_config
from rlx.errors import InputError, RlxError
from rlx.launch.ending import resume_command
from rlx.launch.run_table import run_rows, run_table
from rlx.launch.slurm import is_queued
from rlx.runs.creation import claim
from rlx.runs.folder import RunFolder, SweepFolder, find_runs
from rlx.runs.recovery import last_evaluation
from rlx.runs.sweep import SweepRecord, unstarted_jobs, write_sweep
from rlx.sweeps import planning
from rlx.sweeps.checking import check_jobs
from rlx.sweeps.hydra_sweep import HydraSweep
from rlx.sweeps.jobs import JobRunner, holding, job_server, prepare_run, readable_record
from rlx.sweeps.view import Progress
from rlx.system.console import announce, short_path

_MOST_UNSTARTED_SHOWN = 10

log = logging.getLogger(__name__)


def run_grid(command: HydraCommand, composer: Composer, composed: DictConfig) -> int:
    """Plan a sweep and run it. `composed` is its first job's. Returns the exit code."""
    sweep, combinations = planning.free_folder(composed), _combinations(command, composer, composed)
    first = planning.plan_jobs(composer, sweep, dict(itertools.islice(combinations.items(), 1)))
    config = parse_config(next(iter(first.values())).config)
    parallel = planning.jobs_at_a_time(planning.parallel_of(composed), config)
    parallel = min(parallel, len(combinations))
    # It imports torch while the other jobs are composed.
    with job_server(config, parallel) as server:
        planned = planning.plan_jobs(composer, sweep, combinations)
        jobs = {RunFolder(sweep.path / job.folder): job for job in planned.values()}
        if len(jobs) < len(planned):
            raise InputError(
                "hydra.sweep.subdir gives two jobs one folder. Add ${hydra.job.num} to it."
            )
        record = SweepRecord(
            command=command.typed, working_dir=os.getcwd(), parallel=parallel, jobs=[*jobs.values()]
        )
        hydra = HydraSweep(composer, composed, sweep, record)
        check_jobs(server, sweep, planned, is_remote=hydra.is_remote)
        claim(sweep)
        with holding(sweep) as stop, hydra.multirun():
            write_sweep(sweep, record)
            if hydra.has_launcher:
                server.close()
                hydra.launch(range(len(jobs)), stop)
            else:
                budgets = {run: job.config["total_timesteps"] for run, job in jobs.items()}
                grid = Grid(sweep, budgets, lambda run: prepare_run(sweep, record, jobs[run]))
                JobRunner(sweep, record, server, hydra=hydra).run(grid, stop)
    return conclude(sweep, stop.signal)


class Grid:
    """The schedule of a sweep: its runs in their order."""

    def __init__(
        self,
        sweep: SweepFolder,
        steps_left: Mapping[RunFolder, int],
        prepare: Callable[[RunFolder], object] = lambda run: None,
        done: int = 0,
    ) -> None:
        self._sweep, self._steps_left, self._prepare = sweep, dict(steps_left), prepare
        self._waiting = deque(steps_left)
        self.done, self.failed = done, 0

    def next_run(self) -> RunFolder | None:
        while self._waiting:
            run = self._waiting.popleft()
            try:
                self._prepare(run)
                return run
            except RlxError as error:
                log.error("Job %s: %s", run.path.name, error)
                self.on_end(run, str(error))
        return None

    def on_end(self, run: RunFolder, failure: str | None) -> str:
        del self._steps_left[run]
        record, name = readable_record(run), run.path.relative_to(self._sweep.path)
        if failure or not record or not _is_finished_or_queued(run):
            self.failed += 1
            return f"Job {name} did not finish."
        self.done += 1
        if record.state != "finished":
            return f"Job {name} is submitted."
        said = "" if record.score is None else f", score {record.score:.2f}"
        if evaluation := last_evaluation(run, record):
            said += f", evaluation {marked_cut(f'{evaluation.mean:.2f}', evaluation.capped)}"
        return f"Job {name} finished{said}."

    def progress(self) -> Progress:
        running = len(self._steps_left) - len(self._waiting)
        counts = {"done": self.done, "running": running, "failed": self.failed}
        return Progress(counts | {"waiting": len(self._waiting)}, sum(self._steps_left.values()))


def conclude(sweep: SweepFolder, signal: int | None) -> int:
    """Show how a sweep's jobs ended, and return the exit code."""
    runs, unstarted = list(find_runs(sweep.path)), list(unstarted_jobs(sweep))
    announce(run_table(run_rows(runs, unstarted[:_MOST_UNSTARTED_SHOWN])))
    if len(unstarted) > _MOST_UNSTARTED_SHOWN:
        announce(f"{len(unstarted) - _MOST_UNSTARTED_SHOWN:,} more jobs have not started.")
    stopped = 128 + signal if signal else 0
    if unstarted or not all(map(_is_finished_or_queued, runs)):
        announce(f"Continue with: {resume_command(sweep)}")
        return stopped or 1
    announce(f"Next: rlx report {shlex.quote(short_path(sweep.path))}")
    return stopped


def _is_finished_or_queued(run: RunFolder) -> bool:
    record = readable_record(run)
    return record is not None and (record.state == "finished" or is_queued(record.slurm_job))


def _combinations(
    command: HydraCommand, composer: Composer, composed: DictConfig
) -> dict[str, list[str]]:
    if not (sweeper := composed.hydra.sweeper._target_).endswith("BasicSweeper"):
        raise InputError(f"rlx cannot sweep with {sweeper}. Leave it out, or search with rlx tune.")
    sweeper_keys: Any = OmegaConf.to_container(composed.hydra.sweeper)
    words = [f"{key}={value}" for key, value in (sweeper_keys.get("params") or {}).items()]
    overrides = [*map(concealed_word, words), *command.overrides]
    # As in Hydra, the last mention of a key counts and the first fixes its place.
    axes = {each.partition("=")[0]: composer.choices(each, intervals=False) for each in overrides}
    if (size := math.prod(map(len, axes.values()))) > MOST_JOBS:
        raise InputError(f"This sweep has {size:,} jobs, and the limit is {MOST_JOBS:,}. Split it.")
    if not size:
        raise InputError("The sweep has no jobs: one of its lists is empty.")
    return {
        f"Job {number} ({' '.join(each)})": list(each)
        for number, each in enumerate(itertools.product(*axes.values()))
    }
