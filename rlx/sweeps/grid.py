"""A grid sweep, `rlx train -m`: one job for each combination of some lists.

`run_grid` starts a sweep, and `resume_sweep` continues one or adds seeds to it.
"""

import contextlib
import dataclasses
import itertools
import logging
import math
import os
import shlex
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, cast

import yaml
from omegaconf import DictConfig, OmegaConf

from rlx.analysis.text import marked_cut
from rlx.config.changes import changed_config, changed_keys
from rlx.config.interpolation import interpolate_stored
from rlx.config.resolver import Resolved, Resolver
from rlx.config.rules import MOST_JOBS
from rlx.config.schema import TrainConfig, parse_config
from rlx.config.secrets import check_variables
from rlx.config.words import Command, concealed_word, key_of, parse_value
from rlx.errors import InputError, RlxError
from rlx.launch.caller import PythonCall
from rlx.launch.checks import is_complete, resumed_config
from rlx.launch.messages import resume_command
from rlx.launch.repair import restore_record, resume_finished
from rlx.launch.run_table import format_run_table, run_rows
from rlx.launch.slurm import is_queued
from rlx.runs.folder import RunFolder, SweepFolder, find_runs
from rlx.runs.record import DamagedRecord, RunState
from rlx.runs.recovery import last_evaluation
from rlx.runs.run import Run
from rlx.runs.sweep import Job, SweepRecord, read_sweep, unstarted_jobs, write_sweep
from rlx.sweeps import planning
from rlx.sweeps.hydra_sweep import HydraSweep
from rlx.sweeps.jobs import (
    Failure,
    JobRunner,
    job_server,
    locked_sweep,
    prepare_run,
)
from rlx.sweeps.search import resume_search
from rlx.sweeps.view import JobState, Progress
from rlx.system.console import print_result, short_path

_MAX_UNSTARTED_SHOWN = 10

log = logging.getLogger(__name__)


def run_grid(
    sweep: SweepFolder,
    command: Command,
    resolver: Resolver,
    resolved: Resolved,
    python: PythonCall | None = None,
) -> int:
    """Plan, check and run a new sweep, and return the exit code. `resolved` is its first job."""
    combinations = _combinations(command, resolver, resolved.tree)
    first_only = dict(itertools.islice(combinations.items(), 1))
    (first_job,) = planning.plan_jobs(resolver, sweep, first_only).values()
    config = parse_config(first_job.config)
    parallel = planning.jobs_at_a_time(planning.requested_parallel(resolved.tree), config)
    parallel = min(parallel, len(combinations))
    # The server starts this early so that it imports torch while the other jobs are planned.
    with job_server(config, parallel) as server:
        planned = planning.plan_jobs(resolver, sweep, combinations, server)
        jobs = {RunFolder(sweep.path / job.folder): job for job in planned.values()}
        if len(jobs) < len(planned):
            raise InputError(
                "hydra.sweep.subdir gives two jobs one folder. Add ${hydra.job.num} to it."
            )
        record = SweepRecord(
            command=command.typed, working_dir=os.getcwd(), parallel=parallel, jobs=[*jobs.values()]
        )
        record = planning.with_python_code(record, python, config)
        hydra = HydraSweep(resolver, resolved, sweep, record)
        planning.check_jobs(server, sweep, planned, resolver.factory, is_remote=hydra.is_remote)
        planning.create_sweep(sweep, record, resolver.factory)
        with locked_sweep(sweep) as stop, hydra.multirun():
            write_sweep(sweep, record)
            if hydra.has_launcher:
                server.close()
                hydra.launch(stop)
            else:
                budgets = {run: job.config["total_timesteps"] for run, job in jobs.items()}
                grid = Grid(sweep, budgets, lambda run: prepare_run(sweep, record, jobs[run]))
                JobRunner(sweep, record, server, hydra=hydra).run(grid, stop)
    return _conclude(sweep, stop.signal)


def _combinations(command: Command, resolver: Resolver, tree: DictConfig) -> dict[str, list[str]]:
    """Return the overrides of each job, under the label that names the job in an error."""
    sweeper = cast(dict[str, Any], OmegaConf.to_container(tree.hydra.sweeper))
    if not sweeper["_target_"].endswith("BasicSweeper"):
        raise InputError(
            f"rlx cannot sweep with {sweeper['_target_']}. Leave it out, or search with rlx tune."
        )
    in_files = [f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()]
    words = [*map(concealed_word, in_files), *command.overrides]
    # As in Hydra, the last mention of a key gives its values, and the first gives its position.
    axes = {word.partition("=")[0]: resolver.choices(word, intervals=False) for word in words}
    size = math.prod(map(len, axes.values()))
    if size > MOST_JOBS:
        raise InputError(f"This sweep has {size:,} jobs, and the limit is {MOST_JOBS:,}. Split it.")
    if size == 0:
        raise InputError("The sweep has no jobs: one of its lists is empty.")
    return {
        f"Job {number} ({' '.join(overrides)})": list(overrides)
        for number, overrides in enumerate(itertools.product(*axes.values()))
    }


class Grid:
    """The `Schedule` of a grid sweep: every run once, in order."""

    def __init__(
        self,
        sweep: SweepFolder,
        steps_left: Mapping[RunFolder, int],
        prepare: Callable[[RunFolder], object] = lambda run: None,
        done: int = 0,
    ) -> None:
        """`prepare` is called before a run starts. `done` counts the jobs that finished earlier."""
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
                self.on_end(run, Failure(str(error)))
        return None

    def on_end(self, run: RunFolder, failure: Failure | None) -> str:
        del self._steps_left[run]
        opened, name = Run.try_open(run.path), run.path.relative_to(self._sweep.path)
        if failure or not opened or not _is_finished_or_queued(opened):
            self.failed += 1
            return f"Job {name} did not finish."
        self.done += 1
        if opened.record.state is not RunState.FINISHED:
            return f"Job {name} is submitted."
        scores = "" if opened.record.score is None else f", score {opened.record.score:.2f}"
        if evaluation := last_evaluation(opened):
            scores += f", evaluation {marked_cut(f'{evaluation.mean:.2f}', evaluation.capped)}"
        return f"Job {name} finished{scores}."

    def is_out_of_time(self) -> bool:
        return False

    def progress(self) -> Progress:
        counts = {
            JobState.DONE: self.done,
            JobState.RUNNING: len(self._steps_left) - len(self._waiting),
            JobState.FAILED: self.failed,
            JobState.WAITING: len(self._waiting),
        }
        return Progress(counts, sum(self._steps_left.values()))


def _conclude(sweep: SweepFolder, signal: int | None) -> int:
    """Print the table of the sweep's jobs and what to do next, and return the exit code."""
    runs, unstarted = list(find_runs(sweep.path)), list(unstarted_jobs(sweep))
    print_result(format_run_table(run_rows(runs, unstarted[:_MAX_UNSTARTED_SHOWN])))
    if len(unstarted) > _MAX_UNSTARTED_SHOWN:
        print_result(f"{len(unstarted) - _MAX_UNSTARTED_SHOWN:,} more jobs have not started.")
    is_done = not unstarted and all(_is_finished_or_queued(Run.try_open(run.path)) for run in runs)
    if is_done:
        print_result(f"Next: rlx report {shlex.quote(short_path(sweep.path))}")
    else:
        print_result(f"Continue with: {resume_command(sweep)}")
    if signal:
        return 128 + signal
    return 0 if is_done else 1


def _is_finished_or_queued(run: Run | None) -> bool:
    if run is None:
        return False
    return run.record.state is RunState.FINISHED or is_queued(run.record.slurm_job)


def resume_sweep(sweep: SweepFolder, typed: Mapping[str, str]) -> int:
    """Train the jobs of a sweep or a search that have not finished, and return the exit code.

    `typed` has the text of each key=value of the command. `seed=` among them adds jobs first.
    """
    sweep.lock().release()  # Raises if the sweep is running, whose record could change at any time.
    try:
        record = read_sweep(sweep, for_resume=True)
    except DamagedRecord:
        # The runs on disk can still go on. The table at the end names the damage.
        record = SweepRecord(command="", working_dir="", parallel=1, jobs=[])
    if record.search:
        return resume_search(sweep, record, typed)
    typed = dict(typed)
    parallel = parse_value("parallel", typed.pop("parallel", str(record.parallel)))
    if "seed" in typed:
        record = with_more_seeds(sweep, record, typed.pop("seed"))
    _check_unstarted_jobs(sweep, record, typed)
    with locked_sweep(sweep) as stop:
        if record.jobs:
            write_sweep(sweep, record)  # in the current format, and with any new jobs
        runs, left_out = _open_runs(sweep, record)
        configs = {run: resumed_config(run, typed) for run in runs}
        steps_left: dict[RunFolder, int] = {
            run: steps for run in runs if (steps := _steps_left(run, configs[run]))
        }
        unfinished = [config for run, config in configs.items() if run in steps_left]
        for config in unfinished:
            check_variables(config.to_dict())
        grid = Grid(sweep, steps_left, done=len(runs) - len(steps_left))
        if unfinished:
            config = unfinished[0]
            at_a_time = min(planning.jobs_at_a_time(parallel, config), len(steps_left))
            record = dataclasses.replace(record, parallel=at_a_time)
            with job_server(config, at_a_time) as server:
                overrides = [f"{key}={text}" for key, text in typed.items()]
                JobRunner(sweep, record, server, overrides).run(grid, stop)
    return _conclude(sweep, stop.signal) or (1 if left_out or grid.failed else 0)


def _check_unstarted_jobs(
    sweep: SweepFolder, record: SweepRecord, typed: Mapping[str, str]
) -> None:
    """Raise if the keys of a resume would change the settings of a job that has no run yet."""
    overrides = {key: parse_value(key, text) for key, text in typed.items()}
    for job in record.jobs:
        if not RunFolder(sweep.path / job.folder).exists():
            config = parse_config(job.config)
            if keys := changed_keys(config, changed_config(config, overrides)):
                raise InputError(f"{keys[0]} cannot change in a resumed sweep. Start a new one.")


def _open_runs(sweep: SweepFolder, record: SweepRecord) -> tuple[list[Run], int]:
    """Create or repair the sweep's runs. Return them, and the number that had to be left out."""
    planned = {RunFolder(sweep.path / job.folder): job for job in record.jobs}
    folders, runs = dict.fromkeys([*find_runs(sweep.path), *planned]), []
    for folder in folders:
        try:
            if folder in planned:
                runs.append(prepare_run(sweep, record, planned[folder]))
            else:
                runs.append(restore_record(folder))
        except RlxError as error:
            log.error("Job %s is left out: %s", folder.path.name, error)
    return runs, len(folders) - len(runs)


def _steps_left(run: Run, config: TrainConfig) -> int:
    """Return the steps that a run has left, or 0 if the sweep is not to start it."""
    if is_complete(run.record, config):
        resume_finished(run, config)
        return 0
    if run.is_live() or is_queued(run.record.slurm_job) or run.record.state is RunState.PAUSED:
        return 0
    return max(config.total_timesteps - run.record.timesteps, 1)


def with_more_seeds(sweep: SweepFolder, record: SweepRecord, seeds_text: str) -> SweepRecord:
    """Return the record with a job added for each configuration and seed that it lacks.

    A new job copies the settings of an existing one, whatever the YAML files say by now. Only the
    values that are made from `${seed}` are resolved again.
    """
    if not record.jobs:
        raise InputError(
            f"The sweep.json of {sweep.path} is lost. "
            "Train the seeds with the command that `rlx status RUN` shows."
        )
    words = Resolver().choices(f"seed={seeds_text.removeprefix('[').removesuffix(']')}")
    seeds = [parse_value("seed", word.removeprefix("seed=")) for word in words]
    # Jobs with the same budget, whose overrides differ only in the seed, are one configuration.
    configurations: dict[tuple[int, tuple[str, ...]], list[Job]] = {}
    for job in record.jobs:
        shared = (word for word in job.overrides if key_of(word) not in ("seed", "total_timesteps"))
        configurations.setdefault((_current_budget(sweep, job), tuple(shared)), []).append(job)
    if len(record.jobs) + len(configurations) * len(set(words)) > MOST_JOBS:
        raise InputError(f"That would be over the limit of {MOST_JOBS:,} jobs. Add fewer seeds.")

    taken = {job.folder for job in record.jobs} | set(os.listdir(sweep.path))
    numbers = (name for name in map(str, itertools.count(len(record.jobs))) if name not in taken)
    pattern, added = _folder_pattern(sweep), []
    for (budget, _), jobs in configurations.items():
        template, present = parse_config(jobs[0].config), {job.config["seed"] for job in jobs}
        for seed in seeds:
            config = changed_config(template, {"seed": seed, "total_timesteps": budget}).to_dict()
            if config["seed"] in present:
                continue
            present.add(config["seed"])
            folder = _folder_from_pattern(pattern, config) if pattern else None
            if not folder or folder in taken or (sweep.path / folder).exists():
                folder = next(numbers)
            taken.add(folder)
            added.append(Job(folder, _updated_overrides(jobs[0], config), config))
    return dataclasses.replace(record, jobs=[*record.jobs, *added])


def _current_budget(sweep: SweepFolder, job: Job) -> int:
    """Return a job's total_timesteps, which a resume may have raised since it was planned."""
    run = Run.try_open(sweep.path / job.folder)
    return run.record.total_timesteps if run else job.config["total_timesteps"]


def _folder_pattern(sweep: SweepFolder) -> str | None:
    """Return the sweep's `hydra.sweep.subdir`, if that names folders by the seed."""
    with contextlib.suppress(OSError, yaml.YAMLError, LookupError, TypeError):
        subdir = str(yaml.safe_load(sweep.hydra_record.read_bytes())["hydra"]["sweep"]["subdir"])
        if "${seed}" in subdir:
            return subdir
    return None


def _folder_from_pattern(pattern: str, config: dict[str, Any]) -> str | None:
    """Return None if the pattern needs more than the job's settings, such as Hydra's own keys."""
    try:
        return str(interpolate_stored(config, {"folder": pattern})[0]["folder"])
    except InputError:
        return None


def _updated_overrides(template: Job, config: dict[str, Any]) -> list[str]:
    """Return the template's overrides, with the seed and the budget of `config`."""
    changed = [key for key in ("total_timesteps", "seed") if config[key] != template.config[key]]
    kept = [word for word in template.overrides if key_of(word) not in changed]
    return [*kept, *(f"{key}={config[key]}" for key in changed)]
