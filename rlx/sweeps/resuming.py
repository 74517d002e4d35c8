"""Continuing every unfinished job of a sweep. No job's damage stops another."""

import concurrent.futures
import logging
from collections.abc import Mapping

from rlx.config.changes import changed_config, changed_keys
from rlx.config.overrides import parse_value
from rlx.config.schema import parse_config
from rlx.errors import InputError, RlxError
from rlx.launch.repair import restore_record
from rlx.launch.resuming import is_complete, resume_finished, resumed_config
from rlx.launch.slurm import is_queued
from rlx.runs.creation import create_run, new_record
from rlx.runs.folder import RunFolder, SweepFolder, find_runs
from rlx.runs.record import DamagedRecord, read_record
from rlx.runs.sweep import SweepRecord, read_sweep, write_sweep
from rlx.sweeps.jobs import conduct, origin_of_job, run_job
from rlx.sweeps.seeds import with_more_seeds

log = logging.getLogger(__name__)


def resume_sweep(sweep: SweepFolder, texts: Mapping[str, str]) -> int:
    """Train the jobs that have not finished or not started, and return the exit code.

    `seed=` among the keys adds jobs first.
    """
    texts = dict(texts)
    seeds = texts.pop("seed", None)
    try:
        record = read_sweep(sweep)
    except InputError:
        # The table at the end names the damage.
        record = SweepRecord(command="", working_dir="", parallel=1, jobs=[])
    if seeds is not None:
        record = with_more_seeds(sweep, record, seeds)
    planned = {RunFolder(sweep.path / job.folder): job for job in record.jobs}
    runs = list(dict.fromkeys([*find_runs(sweep.path), *planned]))
    overrides = {key: parse_value(key, text) for key, text in texts.items()}
    for config in (parse_config(job.config) for run, job in planned.items() if not run.exists()):
        for key in changed_keys(config, changed_config(config, overrides)):
            raise InputError(f"{key} cannot change in a resumed sweep. Start a new one.")

    def make_or_restore(run: RunFolder) -> None:
        if not (job := planned.get(run)):
            restore_record(run)
            return
        config, origin = parse_config(job.config), origin_of_job(sweep, record, job.overrides)
        if not run.exists() and not run.monitors.exists() and not run.checkpoints.exists():
            create_run(run, config, **origin)
            return
        try:
            read_record(run)
        except DamagedRecord:
            restore_record(run, new_record(config, **origin))

    def is_unfinished(run: RunFolder) -> bool:
        saved, config = read_record(run), resumed_config(run, texts)
        if is_complete(saved, config):
            resume_finished(run, config)
            return False
        return not run.is_live() and not is_queued(saved.slurm_job)

    exit_codes = []

    def work() -> None:
        if seeds is not None:
            write_sweep(sweep, record)
        readable = []
        for run in runs:
            try:
                make_or_restore(run)
                readable.append(run)
            except RlxError as error:
                log.error("Job %s is left out: %s", run.path.name, error)
                exit_codes.append(error.exit_code)
        unfinished = list(filter(is_unfinished, readable))
        words = [f"{key}={text}" for key, text in texts.items()]
        with concurrent.futures.ThreadPoolExecutor(record.parallel) as pool:
            exit_codes.extend(
                pool.map(lambda run: run_job(sweep, run, record.parallel, words), unfinished)
            )

    return conduct(sweep, work) or int(any(exit_codes))
