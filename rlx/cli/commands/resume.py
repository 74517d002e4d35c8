"""`rlx resume`."""

import concurrent.futures
import os
from pathlib import Path
from typing import Any

from rlx.cli.arguments import exit_on_help, split_arguments
from rlx.config.changes import SAFE, changed_config
from rlx.config.overrides import parse_value
from rlx.config.schema import TrainConfig, parse_config
from rlx.errors import InputError
from rlx.launch.node import this_node
from rlx.launch.slurm import is_queued
from rlx.launch.starting import check_startable, start, torchrun_overrides, tune_process
from rlx.runs.checkpoints import check_has_checkpoint, list_checkpoints
from rlx.runs.creation import create_run
from rlx.runs.folder import RunFolder, SweepFolder, find_runs, one_run
from rlx.runs.record import RunRecord, read_record
from rlx.runs.sweep import read_sweep, unstarted_jobs
from rlx.sweeps.jobs import conduct, run_job
from rlx.system.console import announce, short_path
from rlx.system.imports import look_for_modules_in
from rlx.system.signals import exit_on_stop_signals

USAGE = f"""\
usage: rlx resume RUN|SWEEP [total_timesteps=N] [key=value...]

Continues a run in its own folder, or every unfinished job of a sweep.
These keys may change: {", ".join(SAFE)}."""


def main(arguments: list[str]) -> int:
    """Continue a run or a sweep."""
    exit_on_help(arguments, USAGE)
    exit_on_stop_signals()
    paths, texts = split_arguments(arguments, SAFE)
    overrides = {key: parse_value(key, text) for key, text in texts.items()}
    if len(paths) == 1 and SweepFolder(paths[0]).exists():
        return _resume_sweep(paths[0], overrides, [f"{key}={text}" for key, text in texts.items()])
    run = RunFolder(one_run(paths).path.absolute())
    record = read_record(run)
    config = changed_config(parse_config(record.config), torchrun_overrides() | overrides)
    if _is_complete(record, config):
        announce(
            f"{short_path(run.path)} has finished its {record.timesteps:,} steps. "
            "To train on, add a larger total_timesteps=N."
        )
        return 0
    if this_node(config.hardware).leads:
        _check_resumable(run, record, config)
    look_for_modules_in(record.working_dir)
    look_for_modules_in(os.getcwd())
    tune_process(config)
    check_startable(run, config)
    return start(run, config)


def _is_complete(record: RunRecord, config: TrainConfig) -> bool:
    same_or_reached = record.total_timesteps <= config.total_timesteps <= record.timesteps
    return record.state == "finished" and same_or_reached


def _check_resumable(run: RunFolder, record: RunRecord, config: TrainConfig) -> None:
    if run.is_live():
        raise InputError(f"{short_path(run.path)} is still training. Stop it before you resume it.")
    if is_queued(record.slurm_job):
        raise InputError(f"SLURM job {record.slurm_job} has this run. Wait for it, or scancel it.")
    if not os.access(run.path, os.W_OK):
        raise InputError(f"Cannot write to {short_path(run.path)}. Resume a copy of it.")
    check_has_checkpoint(run)
    reached = max((each.step for each in list_checkpoints(run)), default=0)
    if config.total_timesteps < min(reached, record.total_timesteps):
        raise InputError(
            f"total_timesteps={config.total_timesteps} is less than the {reached:,} steps that "
            "this run has taken. It is the whole budget, so give a larger one."
        )


def _resume_sweep(path: Path, overrides: dict[str, Any], as_typed: list[str]) -> int:
    sweep = SweepFolder(path.absolute())
    record = read_sweep(sweep)
    unstarted = list(unstarted_jobs(sweep))
    for _, job in unstarted:
        changed_config(parse_config(job.config), overrides)
    unfinished = []
    for run in find_runs(sweep.path):
        saved = read_record(run)
        is_idle = not run.is_live() and not is_queued(saved.slurm_job)
        if (
            not _is_complete(saved, changed_config(parse_config(saved.config), overrides))
            and is_idle
        ):
            unfinished.append(run)

    def work() -> None:
        for run, job in unstarted:
            config = parse_config(job.config)
            create_run(run, config, record.command, job.overrides, record.working_dir)
        runs = unfinished + [run for run, _ in unstarted]
        with concurrent.futures.ThreadPoolExecutor(record.parallel) as pool:
            list(pool.map(lambda run: run_job(sweep, run, record.parallel, as_typed), runs))

    return conduct(sweep, work)
