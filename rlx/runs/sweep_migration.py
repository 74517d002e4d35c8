"""Migrating sweep.json from format 1."""

import logging
import os
from typing import Any

from rlx.config.overrides import key_of, parse_value
from rlx.errors import InputError
from rlx.runs.folder import SweepFolder, find_runs
from rlx.runs.record import RunState
from rlx.runs.run import Run

FORMAT = 2

log = logging.getLogger(__name__)


def migrate_sweep(
    sweep: SweepFolder, values: dict[str, Any], *, for_resume: bool
) -> dict[str, Any]:
    """Return the contents of a format-1 sweep.json in format 2. This writes nothing."""
    if not values["jobs"] and not values.get("search"):
        values |= _search_from_runs(sweep, values["command"])
    search = values.get("search")
    if search and (sweeper := search.pop("sweeper", None)):
        _migrate_optuna_sweeper(search, sweeper, values["jobs"])
    if for_resume:
        _recover_sweep_keys_from_seed(sweep, values)
    return values | {"format": FORMAT}


def _migrate_optuna_sweeper(
    search: dict[str, Any], sweeper: dict[str, Any], jobs: list[dict[str, Any]]
) -> None:
    """Turn a search by Hydra's Optuna sweeper into an `rlx tune` search with one rung.

    Its trials and scores are all in sweep.json, so its Optuna database is not opened.
    """
    search["minimize"] = sweeper["direction"] == "minimize"
    sweeper_keys = ("hydra.sweeper.", "hydra/sweeper/")
    search["fixed"] = [
        word for word in search["fixed"] if not key_of(word).startswith(sweeper_keys)
    ]
    # `config` held the lower ends of the space. The first job's settings take their place.
    if jobs:
        search["config"] = jobs[0]["config"]
        first = next(trial for trial in search["trials"] if trial["folder"] == jobs[0]["folder"])
        search["config_overrides"] = [f"{key}={value}" for key, value in first["params"].items()]


def _search_from_runs(sweep: SweepFolder, command: str) -> dict[str, Any]:
    """Rebuild the jobs and trials of an early search, whose sweep.json listed neither."""
    records = {}
    for folder in find_runs(sweep.path):
        try:
            records[os.path.relpath(folder.path, sweep.path)] = Run.open(folder.path).record
        except InputError:
            return {}  # Its runs are then treated as those of a plain sweep.
    if not records:
        return {}
    first, jobs, trials = next(iter(records.values())), [], []
    fixed = [w for w in first.overrides if all(w in other.overrides for other in records.values())]
    for name, record in records.items():
        own = dict(word.split("=", 1) for word in record.overrides if word not in fixed)
        trial: dict[str, Any] = {
            "folder": name,
            "params": {key: _number_or_text(key, text) for key, text in own.items()},
        }
        if record.state == RunState.FINISHED and (score := record.evaluation) is not None:
            trial["scores"] = [{"step": record.timesteps, "value": score, "mean_return": score}]
        elif record.state == RunState.FAILED:
            trial["failure"] = "see its train.log"
        trials.append(trial)
        jobs.append({"folder": name, "overrides": record.overrides, "config": record.config})
    search = {
        "fixed": fixed,
        "space": {},  # It was not stored, so the search can take no new trial.
        "rungs": [first.total_timesteps],
        "tune": {"trials": len(trials), "rungs": 1, "finalists": 1, "seeds": 0, "space": []},
        "sweeper": {"direction": "minimize" if "direction=minimize" in command else "maximize"},
        "trials": trials,
    }
    return {"jobs": jobs, "search": search}


def _number_or_text(key: str, text: str) -> float | str:
    value = parse_value(key, text)
    return value if isinstance(value, int | float) else text


def _recover_sweep_keys_from_seed(sweep: SweepFolder, values: dict[str, Any]) -> None:
    """Add `from_seed` to the configurations that lack it, so that new seeds can be added."""
    search = values.get("search")
    configurations: dict[tuple[str, ...], list[dict[str, Any]]] = {}
    for job in values["jobs"]:
        words = [w for w in job["overrides"] if key_of(w) not in ("seed", "total_timesteps")]
        configurations.setdefault(tuple(search["fixed"] if search else words), []).append(job)
    for shared, jobs in configurations.items():
        configs = [job["config"] for job in jobs] + ([search["config"]] if search else [])
        if lacking := [config for config in configs if "from_seed" not in config]:
            from_seed = _keys_from_seed_of_jobs(sweep, values, jobs, list(shared))
            for config in lacking:
                config["from_seed"] = dict(from_seed)


def _keys_from_seed_of_jobs(
    sweep: SweepFolder, values: dict[str, Any], jobs: list[dict[str, Any]], overrides: list[str]
) -> dict[str, Any]:
    """Find the keys in the .hydra/ of a job that has started, or else compose the files again."""
    from rlx.config.composition import composing
    from rlx.config.hydra_command import HydraCommand
    from rlx.config.resolving import keys_from_seed, stored_keys_from_seed

    for job in jobs:
        if (from_seed := stored_keys_from_seed(sweep.path / job["folder"])) is not None:
            return from_seed
    try:
        command = HydraCommand.of_line(values["command"])
        if config_dir := command.flags.get("--config-dir"):
            config_dir = os.path.join(values["working_dir"], config_dir)
        with composing(command.config_name, config_dir) as composer:
            return keys_from_seed(composer.compose(overrides))
    except InputError as error:
        log.warning(
            "Job %s: any values made from ${seed} are unknown, so added seeds keep this job's. %s",
            jobs[0]["folder"],
            error,
        )
        return {}
