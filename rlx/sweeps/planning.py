"""Planning a sweep's jobs and checking them, before anything is written.

Each job is checked twice: here against the schema, and then in a child process that builds its
environment and model. A child also looks at each environment for the recipe. That way the sweep's
own process imports neither torch nor the user's code.
"""

import dataclasses
import functools
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence

from omegaconf import DictConfig

from rlx.config.changes import with_factory
from rlx.config.environments import SUCCESS_KEY
from rlx.config.general_recipe import Task
from rlx.config.resolver import Resolved, Resolver
from rlx.config.schema import TrainConfig, parse_config, traits_of
from rlx.config.secrets import held_variables, watch_references
from rlx.config.settings import flatten, validate
from rlx.config.sweeps import SweepConfig
from rlx.config.words import key_of
from rlx.envs.quick_check import with_success_column
from rlx.errors import InputError, RunError
from rlx.launch.caller import PythonCall
from rlx.launch.checks import check_new_run
from rlx.launch.creation import claim, refuse_if_taken
from rlx.launch.inspection import inspect_task
from rlx.launch.messages import resume_command
from rlx.launch.node import torchrun_shape
from rlx.policies.warm_start import with_init_normalizer
from rlx.runs.folder import RunFolder, SweepFolder, find_runs
from rlx.runs.sweep import Job, SweepRecord
from rlx.system import objects
from rlx.system.children import Channel, Child, ChildFailed, kill_descendants_on_exit
from rlx.system.console import log_to_console, redact_traceback
from rlx.system.files import atomic_write
from rlx.system.fork_server import ForkServer
from rlx.system.redaction import redact
from rlx.system.resources import available_cores

_MAX_PROBLEMS_SHOWN = 5
# From this many configurations on, the check takes long enough to be announced.
_SLOW_CHECK = 50

log = logging.getLogger(__name__)


def new_sweep_folder(resolved: Resolved) -> SweepFolder:
    """Return the folder that `hydra.sweep.dir` names. Raise if a sweep cannot start there."""
    if torchrun_shape():
        raise InputError(
            "torchrun starts one run. Start a sweep without it, with hardware.ranks=N."
        )
    folder = SweepFolder(resolved.folder("hydra.sweep.dir").absolute())
    if folder.exists() and not folder.is_live():
        raise InputError(
            f"{folder.path} holds a run already. Choose another folder, go on with "
            f"{resume_command(folder)}, or add seeds to a sweep: {resume_command(folder)} seed=3,4"
        )
    refuse_if_taken(folder)
    for run in find_runs(folder.path):
        if run.path.parent == folder.path:
            raise InputError(
                f"{folder.path} holds a run already, {run.path}. Choose another folder."
            )
    return folder


def with_python_code(
    record: SweepRecord, python: PythonCall | None, config: TrainConfig
) -> SweepRecord:
    """Return the record with a description of what the sweep was given from Python."""
    if python is None:
        return record
    fields = python.record_fields(config)
    return dataclasses.replace(
        record, python_code=fields["python_code"], python_modules=fields["python_modules"]
    )


def create_sweep(sweep: SweepFolder, record: SweepRecord, factory: bytes | None) -> None:
    """Claim a sweep's folder, and store in it what the jobs need from Python."""
    claim(sweep)
    objects.save(record, sweep.objects)
    if factory:
        with atomic_write(sweep.env_factory) as partial:
            partial.write_bytes(factory)


def stored_factory(sweep: SweepFolder) -> bytes | None:
    """Return the pickle of the environment that a sweep was given from Python, if it has one."""
    return sweep.env_factory.read_bytes() if sweep.env_factory.exists() else None


def job_config(job: Job, factory: bytes | None) -> TrainConfig:
    """Return a job's settings. `factory` is its sweep's."""
    config = parse_config(job.config)
    return with_factory(config, factory) if factory else config


def requested_parallel(tree: DictConfig) -> object:
    """Return the unchecked value of `parallel`, or else the joblib launcher's `n_jobs`."""
    if tree.get("parallel") is not None or "Joblib" not in tree.hydra.launcher._target_:
        return tree.get("parallel")
    n_jobs = tree.hydra.launcher.n_jobs
    return n_jobs if n_jobs > 0 else max(1, available_cores() + 1 + n_jobs)


def jobs_at_a_time(parallel: object, config: TrainConfig) -> int:
    """Check a value of `parallel`, and return the number of jobs that it stands for."""
    count = validate(SweepConfig, {"parallel": parallel}).parallel or 1
    return max(1, available_cores() // config.hardware.ranks) if count == "auto" else count


def plan_job(
    resolver: Resolver,
    overrides: list[str],
    number: int,
    find_init_copy: Callable[[TrainConfig], RunFolder | None] = lambda config: None,
    server: ForkServer | None = None,
) -> Job:
    """Resolve one job's overrides, and check them against the schema.

    `find_init_copy` returns an earlier job's run whose copy of the `init=` policy is to be used.
    """
    overrides = [word for word in overrides if key_of(word) != "parallel"]
    resolved = resolver.resolve(overrides, job_number=number)
    resolved = resolver.fit(resolved, functools.partial(_inspect_in_child, server))
    typed = config = resolved.config
    if sibling := find_init_copy(typed):
        config = dataclasses.replace(typed, init=str(sibling.init.path), vecnormalize=None)
    config = with_init_normalizer(config, overrides, os.getcwd())
    config = dataclasses.replace(config, init=typed.init, vecnormalize=typed.vecnormalize)
    if config.hardware.dry_run:
        raise InputError("hardware.dry_run shows one run's script. Give it to a plain rlx train.")
    return Job(str(resolved.folder("hydra.sweep.subdir")), resolved.words, config.to_dict())


def plan_jobs(
    resolver: Resolver,
    sweep: SweepFolder,
    overrides_by_label: Mapping[str, list[str]],
    server: ForkServer | None = None,
) -> dict[str, Job]:
    """Plan several jobs, and raise if any is invalid. A label names its job in an error."""
    jobs, problems = {}, []
    for number, (label, overrides) in enumerate(overrides_by_label.items()):
        try:
            jobs[label] = job = plan_job(resolver, overrides, number, server=server)
            if os.path.lexists(sweep.path / job.folder):
                refuse_if_taken(RunFolder(sweep.path / job.folder))
        except InputError as error:
            problems.append(f"{label}: {error}")
    _raise_for_problems(problems)
    return jobs


def _inspect_in_child(server: ForkServer | None, config: TrainConfig, with_copies: bool) -> Task:
    variables = held_variables()
    with Child.start(_send_task, config, with_copies, variables=variables, server=server) as child:
        try:
            return child.receive()
        except ChildFailed as error:
            name = config.env.name
            raise RunError(f"Nothing was started: the check of {name} {error}.") from None


def _send_task(parent: Channel, config: TrainConfig, with_copies: bool) -> None:
    log_to_console()
    watch_references(config.to_dict())
    parent.send(inspect_task(config, with_copies))


def check_jobs(
    server: ForkServer,
    sweep: SweepFolder,
    jobs_by_label: Mapping[str, Job],
    factory: bytes | None,
    *,
    needs_success: bool = False,
    is_remote: bool = False,
) -> None:
    """Build the jobs' environments and models in a child process, and raise if any fails.

    :param needs_success: The environments must report `is_success`.
    :param is_remote: The jobs run elsewhere, so this machine's GPUs and memory do not matter.
    """
    distinct: dict[str, tuple[str, Job]] = {}
    for label, job in jobs_by_label.items():
        distinct.setdefault(_build_settings(job), (label, job))
    if len(distinct) >= _SLOW_CHECK:
        log.info("Checking %s configurations.", f"{len(distinct):,}")
    child = Child.start(
        _find_problems,
        *(sweep, dict(distinct.values()), factory, needs_success, is_remote),
        foreground=True,
        variables=held_variables(),
        server=server,
    )
    with child:
        try:
            problems = child.receive()
        except ChildFailed as error:
            raise RunError(f"Nothing was started: the check of the jobs {error}.") from None
        child.wait()
    _raise_for_problems(problems)


def _build_settings(job: Job) -> str:
    """Return the settings that can make a job's build fail. Jobs that share them are built once."""
    # A subclass of the user's could fail on any value of the algorithm's keys.
    has_subclass = bool(job.config["algo"]["_target_"])
    return json.dumps(
        {
            key: value
            for key, value in flatten(job.config).items()
            if traits_of(key).affects_build or (has_subclass and key.startswith("algo."))
        }
    )


def _find_problems(
    parent: Channel,
    sweep: SweepFolder,
    jobs_by_label: dict[str, Job],
    factory: bytes | None,
    needs_success: bool,
    is_remote: bool,
) -> None:
    """In the child process: try each job, and send back a message for each that cannot start."""
    from rlx.algorithms.resources import use_threads

    log_to_console()
    problems = []
    with redact_traceback(), kill_descendants_on_exit(), use_threads(1):
        for label, job in jobs_by_label.items():
            run, config = RunFolder(sweep.path / job.folder), job_config(job, factory)
            try:
                config = check_new_run(run, config, job.overrides, is_remote=is_remote)
                if needs_success:
                    _check_reports_success(config)
            except InputError as error:
                problems.append(redact(f"{label}: {error}"))
    parent.send(problems)


def _check_reports_success(config: TrainConfig) -> None:
    if SUCCESS_KEY not in with_success_column(config).env.info_keys:
        raise InputError(
            f"tune.score=success needs {SUCCESS_KEY} in info, and {config.env.name} gave none in "
            f"a short trial. If it comes later, add env.info_keys=[{SUCCESS_KEY}]."
        )


def _raise_for_problems(problems: Sequence[str]) -> None:
    if not problems:
        return
    lines = ["Nothing was started.", *problems[:_MAX_PROBLEMS_SHOWN]]
    if len(problems) > _MAX_PROBLEMS_SHOWN:
        lines.append(f"... and {len(problems) - _MAX_PROBLEMS_SHOWN} more.")
    raise InputError("\n".join(lines))
