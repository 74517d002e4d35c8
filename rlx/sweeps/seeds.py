"""Adding seeds to a sweep that exists."""

import contextlib
import dataclasses
import itertools
import os
from typing import Any

import yaml

from rlx.config.changes import changed_config
from rlx.config.composition import CONFIG_NAME, composing
from rlx.config.hydra_command import HydraCommand
from rlx.config.limits import MOST_JOBS
from rlx.config.overrides import key_of, parse_value
from rlx.config.resolving import keys_from_seed, resolved_again, stored_keys_from_seed
from rlx.config.schema import TrainConfig, parse_config
from rlx.errors import InputError
from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.record import read_record
from rlx.runs.sweep import Job, SweepRecord


def with_more_seeds(sweep: SweepFolder, record: SweepRecord, text: str) -> SweepRecord:
    """The sweep with a job for each of its configurations on each seed that it lacks.

    A new job copies the settings of an old one, whatever the YAML files say by now. Only those
    that are made from `${seed}` are worked out anew.
    """
    if record.search or not record.jobs:
        raise InputError(
            f"{sweep.path} is a search, or its sweep.json is lost. "
            "Train the seeds with the command that `rlx status RUN` shows."
        )
    with composing(CONFIG_NAME, None) as composer:
        words = composer.choices(f"seed={text.removeprefix('[').removesuffix(']')}")
    seeds = [parse_value("seed", word.removeprefix("seed=")) for word in words]
    # Jobs whose words differ only in the seed are one configuration.
    siblings: dict[tuple[int, tuple[str, ...]], list[Job]] = {}
    for job in record.jobs:
        shared = (word for word in job.overrides if key_of(word) not in ("seed", "total_timesteps"))
        siblings.setdefault((_budget(sweep, job), tuple(shared)), []).append(job)
    if len(record.jobs) + len(siblings) * len(set(map(str, seeds))) > MOST_JOBS:
        raise InputError(f"That would be over the limit of {MOST_JOBS:,} jobs. Add fewer seeds.")
    taken = {job.folder for job in record.jobs} | set(os.listdir(sweep.path))
    numbers = (name for name in map(str, itertools.count(len(record.jobs))) if name not in taken)
    subdir, added = _subdir_by_seed(sweep), []
    for (budget, _), jobs in siblings.items():
        template = _template(sweep, record, jobs)
        present = {job.config["seed"] for job in jobs}
        for seed in seeds:
            config = changed_config(template, {"seed": seed, "total_timesteps": budget}).to_dict()
            if config["seed"] not in present:
                present.add(config["seed"])
                folder = _folder(subdir, config)
                is_free = folder and folder not in taken and not (sweep.path / folder).exists()
                taken.add(folder := folder if is_free else next(numbers))
                added.append(Job(folder, _overrides(jobs[0], config), config))
    return dataclasses.replace(record, jobs=[*record.jobs, *added])


def _template(sweep: SweepFolder, record: SweepRecord, jobs: list[Job]) -> TrainConfig:
    """The settings of one of a configuration's jobs, with the keys that are made from the seed."""
    if "from_seed" in jobs[0].config:
        return parse_config(jobs[0].config)
    # The sweep is from before that note. A job that has started has the keys as they were written.
    for job in jobs:
        if (from_seed := stored_keys_from_seed(sweep.path / job.folder)) is not None:
            return parse_config(job.config | {"from_seed": from_seed})
    command = HydraCommand.of_line(record.command)
    if folder := command.flags.get("--config-dir"):
        folder = os.path.join(record.working_dir, folder)
    with composing(command.config_name, folder) as composer:
        from_seed = keys_from_seed(composer.compose(jobs[0].overrides))
    return parse_config(jobs[0].config | {"from_seed": from_seed})


def _subdir_by_seed(sweep: SweepFolder) -> str:
    """The sweep's `hydra.sweep.subdir`, if it names its folders by the seed."""
    with contextlib.suppress(OSError, yaml.YAMLError, LookupError, TypeError):
        subdir = str(yaml.safe_load(sweep.hydra_record.read_bytes())["hydra"]["sweep"]["subdir"])
        return subdir if "${seed}" in subdir else ""
    return ""


def _folder(subdir: str, config: dict[str, Any]) -> str:
    """Nothing if `subdir` needs more than the job's settings, such as Hydra's own keys."""
    with contextlib.suppress(InputError):
        if subdir:
            return str(resolved_again(config, {"folder": subdir})[0]["folder"])
    return ""


def _budget(sweep: SweepFolder, job: Job) -> int:
    """A resume may have raised it since the job was planned."""
    with contextlib.suppress(InputError):
        return read_record(RunFolder(sweep.path / job.folder)).total_timesteps
    return job.config["total_timesteps"]


def _overrides(sibling: Job, config: dict[str, Any]) -> list[str]:
    changed = [key for key in ("total_timesteps", "seed") if config[key] != sibling.config[key]]
    kept = [word for word in sibling.overrides if key_of(word) not in changed]
    return [*kept, *(f"{key}={config[key]}" for key in changed)]
