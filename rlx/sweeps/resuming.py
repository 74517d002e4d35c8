"""Continuing every unfinished job of a sweep. No job's damage stops another."""

import dataclasses
import logging
from collections.abc import Mapping

from rlx.config.changes import changed_config, changed_keys
from rlx.config.overrides import parse_value
from rlx.config.schema import TrainConfig, parse_config
from rlx.config.secrets import check_variables
from rlx.errors import InputError, RlxError
from rlx.launch.repair import restore_record
from rlx.launch.resuming import is_complete, resume_finished, resumed_config
from rlx.launch.slurm import is_queued
from rlx.runs.folder import RunFolder, SweepFolder, find_runs
from rlx.runs.record import read_record
from rlx.runs.sweep import SweepRecord, read_sweep, write_sweep
from rlx.sweeps.grid import Grid, conclude
from rlx.sweeps.jobs import JobRunner, holding, job_server, prepare_run
from rlx.sweeps.planning import jobs_at_a_time
from rlx.sweeps.seeds import with_more_seeds
from rlx.sweeps.tuning.starting import is_for_search, resume_search

log = logging.getLogger(__name__)


def resume_sweep(sweep: SweepFolder, texts: Mapping[str, str]) -> int:
    """Train the jobs that have not finished or not started, and return the exit code.

    `seed=` among the keys adds jobs first.
    """
    sweep.lock().release()  # the record of a live sweep would be out of date at once
    try:
        record = read_sweep(sweep)
    except InputError:
        # The table at the end names the damage.
        record = SweepRecord(command="", working_dir="", parallel=1, jobs=[])
    if record.search and is_for_search(record.search, texts):
        return resume_search(sweep, record, texts)
    texts = dict(texts)
    seeds, parallel = texts.pop("seed", None), texts.pop("parallel", str(record.parallel))
    if seeds is not None:
        record = with_more_seeds(sweep, record, seeds)
    overrides = {key: parse_value(key, text) for key, text in texts.items()}
    for job in record.jobs:
        if not RunFolder(sweep.path / job.folder).exists():
            config = parse_config(job.config)
            for key in changed_keys(config, changed_config(config, overrides)):
                raise InputError(f"{key} cannot change in a resumed sweep. Start a new one.")
    with holding(sweep) as stop:
        if seeds is not None:
            write_sweep(sweep, record)
        runs, has_failed = _readable_runs(sweep, record)
        configs = {run: resumed_config(run, texts) for run in runs}
        left = {run: steps for run in runs if (steps := _steps_left(run, configs[run]))}
        grid = Grid(sweep, left, done=len(runs) - len(left))
        for run in left:
            check_variables(configs[run].to_dict())
        if left:
            first = configs[next(iter(left))]
            at_a_time = min(jobs_at_a_time(parse_value("parallel", parallel), first), len(left))
            record = dataclasses.replace(record, parallel=at_a_time, search=None)
            with job_server(first, at_a_time) as server:
                words = [f"{key}={text}" for key, text in texts.items()]
                JobRunner(sweep, record, server, words).run(grid, stop)
    return conclude(sweep, stop.signal) or int(has_failed or grid.failed > 0)


def _readable_runs(sweep: SweepFolder, record: SweepRecord) -> tuple[list[RunFolder], bool]:
    """The sweep's runs, made or mended, and whether any had to be left out."""
    planned = {RunFolder(sweep.path / job.folder): job for job in record.jobs}
    runs, readable = dict.fromkeys([*find_runs(sweep.path), *planned]), []
    for run in runs:
        try:
            if run in planned:
                prepare_run(sweep, record, planned[run])
            else:
                restore_record(run)
            readable.append(run)
        except RlxError as error:
            log.error("Job %s is left out: %s", run.path.name, error)
    return readable, len(readable) < len(runs)


def _steps_left(run: RunFolder, config: TrainConfig) -> int:
    """0 for a run that is not this sweep's to start."""
    saved = read_record(run)
    if is_complete(saved, config):
        resume_finished(run, config)
        return 0
    if run.is_live() or is_queued(saved.slurm_job) or saved.state == "paused":
        return 0
    return max(config.total_timesteps - saved.timesteps, 1)
