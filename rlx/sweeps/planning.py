"""`rlx train -m`: Hydra's multirun, with every job checked before the first one trains."""

import contextlib
import dataclasses
import itertools
import logging
import math
import os
import signal
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, flag_override

from rlx.config.composition import Composer, to_train_config
from rlx.config.hydra_command import HydraCommand, folder_of, folder_overrides
from rlx.config.limits import MOST_JOBS
from rlx.config.schema import parse_config
from rlx.errors import InputError, RlxError
from rlx.launch.ending import resume_command
from rlx.launch.node import torchrun_shape
from rlx.launch.starting import check_new_run
from rlx.launch.warm_start import with_init_normalizer
from rlx.runs.creation import claim, create_run, refuse_if_taken
from rlx.runs.folder import RunFolder, SweepFolder, find_runs
from rlx.runs.record import read_record
from rlx.runs.sweep import Job, SweepRecord, read_sweep, write_sweep
from rlx.sweeps import tuning
from rlx.sweeps.jobs import conduct, origin_of_job, run_job, save_running_jobs
from rlx.system.console import log_to_console
from rlx.system.cores import available_cores
from rlx.system.signals import STOP_SIGNALS, ignore_stop_signals, shielding_children
from rlx.system.streams import outlive_readers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A sweep that has been checked, and has no folder yet."""

    folder: SweepFolder
    record: SweepRecord
    search: tuning.Search | None
    corrections: list[str]  # the overrides that composing added to every job
    has_pool: bool  # joblib starts processes of its own


def plan(command: HydraCommand, composer: Composer, composed: DictConfig) -> Plan:
    """List a sweep's jobs, and refuse it if any of them cannot train."""
    outlive_readers()
    if torchrun_shape():
        raise InputError("torchrun starts one run. Leave out -m, or sweep with hardware.ranks=N.")
    folder = SweepFolder(folder_of(composed.hydra.sweep, "dir").absolute())
    if folder.exists() and not folder.is_live():
        raise InputError(
            f"{folder.path} holds a run already. Choose another folder, or add seeds to that "
            f"sweep: {resume_command(folder)} seed=3,4"
        )
    refuse_if_taken(folder)
    for earlier in (each for each in find_runs(folder.path) if each.path.parent == folder.path):
        raise InputError(
            f"{folder.path} holds a run already, {earlier.path}. Choose another folder."
        )
    in_yaml = composed.hydra.sweeper.get("params") or {}
    overrides = [*(f"{key}={value}" for key, value in in_yaml.items()), *command.overrides]
    # As in Hydra, the last mention of a key counts and the first fixes its place.
    axes = {each.partition("=")[0]: composer.choices(each) for each in overrides}
    search = tuning.Search.of(command, composed, axes)
    if not search and (size := math.prod(map(len, axes.values()))) > MOST_JOBS:
        raise InputError(f"This sweep has {size:,} jobs, and the limit is {MOST_JOBS:,}. Split it.")
    combinations = _corners(axes) if search else itertools.product(*axes.values())
    jobs = _checked_jobs(folder, composer, [list(each) for each in combinations], bool(search))
    record = SweepRecord(
        command=command.typed,
        working_dir=os.getcwd(),
        parallel=min(_parallel(composed), composed.hydra.sweeper.n_jobs if search else len(jobs)),
        jobs=[] if search else jobs,
    )
    added = [each for each in jobs[0].overrides if each.startswith(("env=", "env.name="))]
    shared = [each for each in added if all(each in job.overrides for job in jobs)]
    is_env_swept = len(axes.get("env", [])) > 1
    corrections = [] if is_env_swept else [each for each in shared if each not in overrides]
    return Plan(folder, record, search, corrections, _parallel(composed) > 1)


def run(command: HydraCommand, plan: Plan) -> int:
    """Run a planned sweep, and return the exit code."""
    claim(plan.folder)
    write_sweep(plan.folder, plan.record)
    pinned = [*plan.corrections, *folder_overrides("hydra.sweep.dir", plan.folder.path)]
    if plan.has_pool:
        _start_resource_trackers()

    def work() -> None:
        with shielding_children() if plan.has_pool else contextlib.nullcontext():
            (plan.search or command).run(_task, *pinned)

    code = conduct(plan.folder, work)
    if plan.search:
        plan.search.announce_best(plan.folder)
    return code


def _start_resource_trackers() -> None:
    """joblib's pool needs them until this process exits, so the sweep's guard must not end them."""
    from multiprocessing import resource_tracker

    from joblib.externals.loky.backend import resource_tracker as lokys

    resource_tracker.ensure_running()
    lokys.ensure_running()


def _corners(axes: dict[str, list[str]]) -> list[tuple[str, ...]]:
    """A search space is too large to check whole; its lowest and highest settings stand for it."""
    # Each choice of a group has tuned values of its own, which composing offers to Hydra.
    corners = [
        [values if key in ("env", "algo") else [values[end]] for key, values in axes.items()]
        for end in (0, -1)
    ]
    return [each for corner in corners for each in itertools.product(*corner)]


def _checked_jobs(
    folder: SweepFolder, composer: Composer, combinations: list[list[str]], searching: bool
) -> list[Job]:
    jobs, problems, checked = [], [], []
    for number, overrides in enumerate(combinations):
        try:
            composed = composer.compose(overrides)
            config = with_init_normalizer(to_train_config(composed), overrides, os.getcwd())
            if config.hardware.dry_run:
                raise InputError("hardware.dry_run shows one run's script. Leave out -m.")
            if searching and not config.eval.episodes:
                raise InputError("A search tunes on the evaluation score. Raise eval.episodes.")
            with flag_override(composed.hydra.job, "readonly", False):
                composed.hydra.job.id = composed.hydra.job.num = number
            subfolder = str(folder_of(composed.hydra.sweep, "subdir"))
            refuse_if_taken(RunFolder(folder.path / subfolder))
            if (any_seed := dataclasses.replace(config, seed=0)) not in checked:
                check_new_run(RunFolder(folder.path / subfolder), config, overrides)
                checked.append(any_seed)
            jobs.append(Job(subfolder, list(composed.hydra.overrides.task), config.to_dict()))
        except InputError as error:
            problems.append(f"Job {number} ({' '.join(overrides)}): {error}")
    if problems:
        more = [f"... and {len(problems) - 5} more."] if len(problems) > 5 else []
        raise InputError("\n".join(["Nothing was started.", *problems[:5], *more]))
    if not jobs:
        raise InputError("The sweep has no jobs: one of its lists is empty.")
    if not searching and len({job.folder for job in jobs}) < len(jobs):
        raise InputError(
            "hydra.sweep.subdir gives two jobs one folder. Add ${hydra.job.num} to it."
        )
    return jobs


def _parallel(composed: DictConfig) -> int:
    if "Joblib" not in composed.hydra.launcher._target_:
        return 1
    wanted = composed.hydra.launcher.n_jobs
    return int(wanted if wanted > 0 else max(1, available_cores() + 1 + wanted))


def _task(composed: DictConfig) -> float:
    """Runs wherever the launcher puts it. Returns the score for a tuner, NaN for a failure."""
    log_to_console()
    hydra = HydraConfig.get()
    sweep = SweepFolder(Path(hydra.sweep.dir))
    run, record = RunFolder(sweep.path / str(hydra.sweep.subdir)), read_sweep(sweep)
    if "Joblib" in hydra.launcher._target_ and record.parallel > 1:
        ignore_stop_signals()  # the sweep's own process stops the jobs
    elif "submitit" in hydra.launcher._target_:
        _save_before_submitit_requeues()
    try:
        # It exists already when SLURM has requeued this job.
        if not run.exists() and not sweep.stop_marker.exists():
            if record.jobs:
                job = record.jobs[hydra.job.num]
                config, overrides = parse_config(job.config), job.overrides
            else:
                config, overrides = to_train_config(composed), list(hydra.overrides.task)
                config = with_init_normalizer(config, overrides, record.working_dir)
            create_run(run, config, **origin_of_job(sweep, record, overrides))
        run_job(sweep, run, record.parallel, [])
        result = read_record(run) if run.exists() else None
    except RlxError as error:
        log.error("Job %s: %s", run.path.name, error)
        return math.nan
    finished = result is not None and result.state == "finished"
    return result.evaluation if result and finished and result.evaluation is not None else math.nan


def _save_before_submitit_requeues() -> None:
    submitits: dict[int, Any] = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def save_first(number: int, frame: FrameType | None) -> None:
        save_running_jobs()
        if callable(submitits[number]):
            submitits[number](number, frame)

    for number in STOP_SIGNALS:
        signal.signal(number, save_first)
