"""Adding seeds to a sweep that exists."""

import contextlib
import dataclasses
import itertools
import json
import os
from typing import Any

from rlx.config.composition import CONFIG_NAME, composing
from rlx.config.limits import MOST_JOBS
from rlx.config.overrides import key_of, parse_value
from rlx.config.schema import parse_config
from rlx.errors import InputError
from rlx.runs.folder import RunFolder, SweepFolder
from rlx.runs.record import read_record
from rlx.runs.sweep import Job, SweepRecord


def with_more_seeds(sweep: SweepFolder, record: SweepRecord, text: str) -> SweepRecord:
    """The sweep with a job for each of its configurations on each seed that it lacks.

    A new job copies the settings of an old one, whatever the YAML files say by now.
    """
    if record.search or not record.jobs:
        raise InputError(
            f"{sweep.path} is a search, or its sweep.json is lost. "
            "Train the seeds with the command that `rlx status RUN` shows."
        )
    if any("${seed}" in word for job in record.jobs for word in job.overrides):
        raise InputError(
            "Other keys of this sweep are made from ${seed}, so its jobs cannot be copied. Start a "
            "second sweep with the new seeds; plot and report pool the two."
        )
    with composing(CONFIG_NAME, None) as composer:
        words = composer.choices(f"seed={text.removeprefix('[').removesuffix(']')}")
    seeds = [parse_value("seed", word.removeprefix("seed=")) for word in words]
    siblings: dict[str, list[Job]] = {}
    for job in record.jobs:
        settings = parse_config(job.config).to_dict() | {"seed": 0}
        settings["total_timesteps"] = _budget(sweep, job)
        siblings.setdefault(json.dumps(settings), []).append(job)
    taken = {job.folder for job in record.jobs} | set(os.listdir(sweep.path))
    folders = (name for name in map(str, itertools.count(len(record.jobs))) if name not in taken)
    added = [
        Job(next(folders), _overrides(jobs[0], config), config)
        for shared, jobs in siblings.items()
        for seed in dict.fromkeys(seeds)
        if seed not in [job.config["seed"] for job in jobs]
        for config in [parse_config(json.loads(shared) | {"seed": seed}).to_dict()]
    ]
    if len(record.jobs) + len(added) > MOST_JOBS:
        raise InputError(f"That would be over the limit of {MOST_JOBS:,} jobs. Add fewer seeds.")
    return dataclasses.replace(record, jobs=[*record.jobs, *added])


def _budget(sweep: SweepFolder, job: Job) -> int:
    """A resume may have raised it since the job was planned."""
    with contextlib.suppress(InputError):
        return read_record(RunFolder(sweep.path / job.folder)).total_timesteps
    return job.config["total_timesteps"]


def _overrides(sibling: Job, config: dict[str, Any]) -> list[str]:
    changed = [key for key in ("total_timesteps", "seed") if config[key] != sibling.config[key]]
    kept = [word for word in sibling.overrides if key_of(word) not in changed]
    return [*kept, *(f"{key}={config[key]}" for key in changed)]
