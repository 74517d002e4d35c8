"""From a command's words to a sweep's folder and its jobs, before anything is written."""

import dataclasses
import os
from collections.abc import Callable, Mapping

from omegaconf import DictConfig

from rlx.config.composition import Composer, to_train_config, typed_words
from rlx.config.hydra_command import folder_of
from rlx.config.overrides import key_of
from rlx.config.schema import TrainConfig
from rlx.config.sweeps import SweepConfig
from rlx.config.validation import validate
from rlx.errors import InputError
from rlx.launch.ending import resume_command
from rlx.launch.node import torchrun_shape
from rlx.launch.warm_start import with_init_normalizer
from rlx.runs.creation import refuse_if_taken
from rlx.runs.folder import RunFolder, SweepFolder, find_runs
from rlx.runs.sweep import Job
from rlx.sweeps.checking import refuse
from rlx.system.cores import available_cores


def free_folder(composed: DictConfig) -> SweepFolder:
    """The folder of a new sweep, which must hold no other."""
    if torchrun_shape():
        raise InputError(
            "torchrun starts one run. Start a sweep without it, with hardware.ranks=N."
        )
    folder = SweepFolder(folder_of(composed, "hydra.sweep.dir").absolute())
    if folder.exists() and not folder.is_live():
        raise InputError(
            f"{folder.path} holds a run already. Choose another folder, go on with "
            f"{resume_command(folder)}, or add seeds to a sweep: {resume_command(folder)} seed=3,4"
        )
    refuse_if_taken(folder)
    for earlier in (each for each in find_runs(folder.path) if each.path.parent == folder.path):
        raise InputError(
            f"{folder.path} holds a run already, {earlier.path}. Choose another folder."
        )
    return folder


def jobs_at_a_time(wanted: object, config: TrainConfig) -> int:
    """The number that a value of `parallel` stands for."""
    parallel = validate(SweepConfig, {"parallel": wanted}).parallel or 1
    return max(1, available_cores() // config.hardware.ranks) if parallel == "auto" else parallel


def parallel_of(composed: DictConfig) -> object:
    """The value of `parallel`, or what the joblib launcher's `n_jobs` says in its place."""
    if composed.get("parallel") is not None or "Joblib" not in composed.hydra.launcher._target_:
        return composed.get("parallel")
    wanted = composed.hydra.launcher.n_jobs
    return wanted if wanted > 0 else max(1, available_cores() + 1 + wanted)


def plan_job(
    composer: Composer,
    overrides: list[str],
    number: int,
    run_with_init: Callable[[TrainConfig], RunFolder | None] = lambda config: None,
) -> Job:
    """One job, checked against the schema and its rules."""
    overrides = [each for each in overrides if key_of(each) != "parallel"]
    composed = composer.compose_job(overrides, number)
    typed = config = to_train_config(composed)
    if sibling := run_with_init(typed):
        config = dataclasses.replace(typed, init=str(sibling.init.path), vecnormalize=None)
    config = with_init_normalizer(config, overrides, os.getcwd())
    config = dataclasses.replace(config, init=typed.init, vecnormalize=typed.vecnormalize)
    if config.hardware.dry_run:
        raise InputError("hardware.dry_run shows one run's script. Give it to a plain rlx train.")
    folder = str(folder_of(composed, "hydra.sweep.subdir"))
    return Job(folder, typed_words(composed.hydra.overrides.task), config.to_dict())


def plan_jobs(
    composer: Composer, sweep: SweepFolder, combinations: Mapping[str, list[str]]
) -> dict[str, Job]:
    """The job of each labelled list of overrides. One that is invalid refuses them all."""
    jobs, problems = {}, []
    for number, (label, overrides) in enumerate(combinations.items()):
        try:
            jobs[label] = job = plan_job(composer, overrides, number)
            if os.path.lexists(sweep.path / job.folder):
                refuse_if_taken(RunFolder(sweep.path / job.folder))
        except InputError as error:
            problems.append(f"{label}: {error}")
    refuse(problems)
    return jobs
