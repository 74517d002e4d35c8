"""`rlx resume`."""

import concurrent.futures
from pathlib import Path

from rlx.cli.arguments import exit_on_help, split_arguments
from rlx.config.changes import SAFE, changed_config, changed_keys
from rlx.config.overrides import parse_value
from rlx.config.schema import parse_config
from rlx.errors import InputError
from rlx.launch.caller import Caller
from rlx.launch.ending import python_resume_call
from rlx.launch.resuming import check_resumable, describe_completion, is_complete, resumed_config
from rlx.launch.slurm import is_queued
from rlx.launch.starting import start, tune_process
from rlx.runs.creation import create_run
from rlx.runs.folder import RunFolder, SweepFolder, find_runs, one_run
from rlx.runs.record import read_record
from rlx.runs.sweep import read_sweep, unstarted_jobs
from rlx.sweeps.jobs import conduct, run_job
from rlx.system.console import announce
from rlx.system.signals import exit_on_stop_signals

USAGE = f"""\
usage: rlx resume RUN|SWEEP [total_timesteps=N] [key=value...]

Continues a run in its own folder, or every unfinished job of a sweep.
These keys may change: {", ".join(SAFE)}. For any other, see rlx fork."""


def main(arguments: list[str]) -> int:
    """Continue a run or a sweep."""
    exit_on_help(arguments, USAGE)
    exit_on_stop_signals()
    paths, texts = split_arguments(arguments, SAFE)
    if len(paths) == 1 and SweepFolder(paths[0]).exists():
        return _resume_sweep(paths[0], texts)
    run = RunFolder(one_run(paths).path.absolute())
    record, config = read_record(run), resumed_config(run, texts)
    if is_complete(record, config):
        announce(describe_completion(run, record))
        return 0
    if record.python_callbacks:
        raise InputError(
            "This run's callbacks were given from Python, so it goes on from there: "
            + python_resume_call(run, record)
        )
    tune_process(config)
    check_resumable(run, config)
    return start(run, config, Caller())


def _resume_sweep(path: Path, texts: dict[str, str]) -> int:
    sweep = SweepFolder(path.absolute())
    record, as_typed = read_sweep(sweep), [f"{key}={text}" for key, text in texts.items()]
    unstarted = list(unstarted_jobs(sweep))
    overrides = {key: parse_value(key, text) for key, text in texts.items()}
    for _, job in unstarted:
        planned = parse_config(job.config)
        for key in changed_keys(planned, changed_config(planned, overrides)):
            raise InputError(f"{key} cannot change in a resumed sweep. Start a new one.")
    unfinished = []
    for run in find_runs(sweep.path):
        saved = read_record(run)
        is_idle = not run.is_live() and not is_queued(saved.slurm_job)
        if not is_complete(saved, resumed_config(run, texts)) and is_idle:
            unfinished.append(run)

    def work() -> None:
        for run, job in unstarted:
            config = parse_config(job.config)
            create_run(run, config, record.command, job.overrides, record.working_dir)
        runs = unfinished + [run for run, _ in unstarted]
        with concurrent.futures.ThreadPoolExecutor(record.parallel) as pool:
            list(pool.map(lambda run: run_job(sweep, run, record.parallel, as_typed), runs))

    return conduct(sweep, work)
