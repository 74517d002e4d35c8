"""The migration from format 1 to format 2. No other module knows what format 1 looked like.

`migrate` converts the contents of one file as they are read, and writes nothing. So commands that
only read work on a read-only folder. A resume then saves the migrated run.json with one atomic
rename, and that is the whole migration on disk: a kill leaves the run in format 1 or in format 2.
Old checkpoints and old lines of incidents.jsonl are never rewritten, but migrated at each reading.

Format 1 gained fields over time, so any field that is filled in here may be there already.
"""

import contextlib
import dataclasses
import json
import logging
import math
import os
import re
import statistics
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlx.config.settings import flatten
from rlx.config.words import Command, key_of, parse_value
from rlx.errors import InputError
from rlx.runs.checkpoints import list_checkpoints
from rlx.runs.folder import MONITOR_SUFFIX, RunFolder, SweepFolder, find_runs, run_of_checkpoint
from rlx.runs.history import differences, is_from_python, named_code, settings_of, weights_digest
from rlx.runs.record import (
    CALLBACKS,
    DIGEST,
    FORMAT,
    SOURCE,
    UNKNOWN_PARENT,
    Change,
    IncidentCause,
    IncidentKind,
    RunRecord,
    RunState,
    from_json,
)
from rlx.runs.run import Run, read_incidents
from rlx.system.user_code import digest

Values = dict[str, Any]

# The key that stands for the code of a run with `code_unrecorded`, among its settings.
UNRECORDED = "code.unrecorded"

_SETUP_KEYS = {
    "the use of the fast paths": "fast_paths",
    "the version of rlx's rounding": "kernel_version",
    "the processor's instruction set": "cpu_capability",
}
_AGENT_KEYS = {"progress": "counters", "episodes": "episodes", "generators": "rng"}
# Format 1 had only an incident's message to tell its cause by.
_CAUSES = [
    (IncidentKind.FAILURE, "^Training diverged", IncidentCause.DIVERGED),
    (IncidentKind.FAILURE, "Mend the environment", IncidentCause.ENVIRONMENT),
    (IncidentKind.INEXACT_RESUME, "the source of", IncidentCause.SOURCE_EDITED),
]

log = logging.getLogger(__name__)


def migrate(path: Path, contents: Values, *, for_resume: bool = False) -> Values:
    """Return the contents of a stored file as format 2 has them.

    `path` is a run.json, a sweep.json, an incidents.jsonl (with one line as `contents`) or a
    checkpoint's state.RANK.pt. Its folder is read for what format 1 did not record.
    `for_resume` adds a slow step for a sweep that is to get more jobs: it may compose YAML files.
    """
    match path.name:
        case "run.json":
            return _migrate_record(contents, RunFolder(path.parent))
        case "sweep.json":
            return _migrate_sweep(contents, SweepFolder(path.parent), for_resume=for_resume)
        case "incidents.jsonl":
            return _migrate_incident(contents)
        case _:
            return _migrate_state(contents, path.parent)


# run.json and incidents.jsonl


def _migrate_record(old: Values, folder: RunFolder) -> Values:
    # A checkpoint's copy of run.json is completed from its run, so that the two agree.
    run = run_of_checkpoint(folder.path) or folder
    values = _with_new_fields(old)
    record = from_json(RunRecord, values)
    if old.get("changes") is None:
        record.incidents += read_incidents(folder)
        changes = _changes_at_fork(record) + _changes_at_resumes(record, run)
        values["changes"] = [dataclasses.asdict(change) for change in changes]
    if record.parent and record.parent.step and not record.origin:
        values["origin"] = _origin_of_fork(record, run)
    if not record.config.get("from_seed"):
        values["config"]["from_seed"] = _stored_keys_from_seed(run) or {}
    if "sweep" not in old:
        values |= _sweep_fields(record, run)
    if record.config.get("init") and not record.init_weights:
        migrated = Run(run.path, from_json(RunRecord, values))
        values["init_weights"] = weights_digest(run.init) or _family_digest(migrated)
    return values


def _with_new_fields(old: Values) -> Values:
    """Return a record with the fields that follow from its own contents."""
    if old["format"] == FORMAT:
        return old
    return old | {
        "format": FORMAT,
        "config": _migrate_config(old["config"], old.get("overrides", [])),
        "sources": old.get("sources") or {},
        "code_unrecorded": old.get("sources") is None,
        "changes": old.get("changes") or [],
        "incidents": [_migrate_incident(incident) for incident in old.get("incidents", [])],
    }


def _migrate_config(old: Values, overrides: list[str]) -> Values:
    env, algo = dict(old.get("env", {})), dict(old.get("algo", {}))
    if env.get("family") in ("gym", "mujoco", "python"):
        env.setdefault("adapt", False)  # Before this key, rlx adapted no space.
    typed = [word.removeprefix("algo=") for word in overrides if word.startswith("algo=")]
    if typed and not algo.get("label"):
        algo["label"] = typed[-1]
    algo.setdefault("user_keys", None)  # Before this note, a subclass got every recorded value.
    # These three had values other than SB3's on every task.
    recipe = "zoo" if old.get("tuned_by") or algo.get("name") in ("ars", "ddpg", "td3") else "sb3"
    return {"recipe": recipe} | old | {"env": env, "algo": algo}


def _migrate_incident(old: Values) -> Values:
    if "cause" in old:
        return old
    for kind, pattern, cause in _CAUSES:
        if old["kind"] == kind and re.search(pattern, old["message"]):
            return old | {"cause": cause}
    return old | {"cause": None}


def _changes_at_fork(record: RunRecord) -> list[Change]:
    """Find what a fork changed, by comparing it with its parent."""
    if not (record.parent and record.parent.step):
        return []
    step, path = record.parent.step, Path(record.parent.path)
    # Another run may have taken the parent's place since. That run is younger than the fork.
    if (stored := _read_shallow(path)) and stored.started < record.started:
        with contextlib.suppress(InputError):
            parent = Run.open(path).record
            inherited = [change for change in parent.changes if change.step <= step]
            return inherited + _differences(parent, record, step)
    return [Change(step, UNKNOWN_PARENT, path.name)]


def _changes_at_resumes(record: RunRecord, run: RunFolder) -> list[Change]:
    """Find what resumes changed, from the oldest checkpoint and from the first command."""
    start = record.parent.step if record.parent else 0
    resumes = sorted(
        incident.step
        for incident in record.incidents
        if incident.kind is IncidentKind.RESUME and incident.step > start
    )
    if not resumes:
        return []
    copies = {c.step: copy for c in list_checkpoints(run) if (copy := _read_shallow(c.path))}
    # A checkpoint that was made later than this record says nothing about its past.
    copies = {step: copy for step, copy in copies.items() if step <= resumes[-1]}
    first = next(iter(copies.values()), record)
    if budget := _first_budget(record, run):
        first = dataclasses.replace(first, config=first.config | {"total_timesteps": budget})

    def step_of(change: Change) -> int:
        """Return the first resume after the last step that is known to have had the old value."""
        if change.key == "total_timesteps":
            known = change.before or 0
        else:
            values = {step: settings_of(copy).get(change.key) for step, copy in copies.items()}
            known = max((step for step in values if values[step] == change.before), default=0)
        return next((step for step in resumes if step >= known), resumes[0])

    changes = [Change(step_of(c), c.key, c.before) for c in _differences(first, record, 0)]
    return sorted(changes, key=lambda change: change.step)


def _read_shallow(folder: Path) -> RunRecord | None:
    """Read a run.json without the guesses that open other records, and so without recursion."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        values = json.loads(RunFolder(folder).record_file.read_bytes())
        return from_json(RunRecord, _with_new_fields(values))
    return None


def _differences(before: RunRecord, after: RunRecord, step: int) -> list[Change]:
    """Compare two records by their values, since only one of them may have `from_seed`."""
    before = dataclasses.replace(before, config=before.config | {"from_seed": {}})
    after = dataclasses.replace(after, config=after.config | {"from_seed": {}})
    return differences(before, after, step)


def _first_budget(record: RunRecord, run: RunFolder) -> int | None:
    """Return the first command's budget. A resume changes neither `overrides` nor .hydra/."""
    budgets = re.findall(r"(?m)^total_timesteps: (.*)", _hydra_config(run) or "")
    budgets += [w.partition("=")[2] for w in record.overrides if key_of(w) == "total_timesteps"]
    with contextlib.suppress(ValueError, IndexError):
        return int(float(budgets[-1]))
    return None


def _origin_of_fork(record: RunRecord, run: RunFolder) -> float:
    """Return when a fork's first ancestor started. The fork's logs have that run's headers."""
    starts = [record.started]
    for path in run.monitors.glob(f"*{MONITOR_SUFFIX}"):
        with (
            contextlib.suppress(OSError, ValueError, KeyError, TypeError),
            open(path, "rb") as file,
        ):
            starts.append(float(json.loads(file.readline().removeprefix(b"#"))["t_start"]))
    return min(starts)


def _sweep_fields(record: RunRecord, run: RunFolder) -> Values:
    """Return `sweep` and `command` for an early job, which stored its whole sweep's command."""
    sweep = SweepFolder(Path(os.path.abspath(run.path)).parent)
    if not sweep.exists() or {"-m", "--multirun"}.isdisjoint(record.command.split()):
        return {}
    command = record.command
    with contextlib.suppress(InputError):  # It may have a flag that rlx no longer takes.
        command = Command.of_line(command).repeating(record.overrides)
    return {"sweep": sweep.name, "command": command}


# The keys that were derived from ${seed}


def _hydra_config(run: RunFolder) -> str | None:
    """Return the YAML that Hydra composed for a run's first command, with its interpolations."""
    with contextlib.suppress(OSError):
        return (run.path / ".hydra/config.yaml").read_text("utf-8", errors="replace")
    return None


def _stored_keys_from_seed(run: RunFolder) -> Values | None:
    """Return `from_seed` as a run's .hydra/ shows it, or None if the run has none."""
    text = _hydra_config(run)
    if text is None:
        return None
    if not re.search(r"\$\{.*seed", text):
        return {}
    import yaml  # Only these runs wait for its import.

    with contextlib.suppress(yaml.YAMLError):
        if isinstance(written := yaml.safe_load(text), dict):
            return _keys_from_seed(written)
    return None


def _keys_from_seed(written: Values) -> Values:
    """Return `from_seed` for a configuration whose interpolations are still unresolved."""
    from rlx.config.interpolation import interpolate_stored  # OmegaConf is slow to import.

    from_seed: Values = {}
    for key, value in flatten(written).items():
        if "${" in str(value) and not key.startswith("hydra."):
            try:
                from_seed |= interpolate_stored(written, {key: value})[1]
            except InputError:  # It also reads something that is gone, such as a variable.
                if "seed}" in str(value):
                    from_seed[key] = value
    return from_seed


# sweep.json


def _migrate_sweep(old: Values, sweep: SweepFolder, *, for_resume: bool) -> Values:
    values: Values = old | {"format": FORMAT}
    if not values["jobs"] and not values.get("search"):
        values |= _search_from_runs(sweep, values["command"])
    for job in values["jobs"]:
        job["config"] = _migrate_config(job["config"], job["overrides"])
    if search := values.get("search"):
        if sweeper := search.pop("sweeper", None):
            _migrate_optuna_sweeper(search, sweeper, values["jobs"])
        search["config"] = _migrate_config(search["config"], search["fixed"])
        # Its new trials start from the values that the old ones did.
        search["fixed"] = [*search["fixed"], f"recipe={search['config']['recipe']}"]
        _migrate_progress(search)
    if for_resume:
        _add_keys_from_seed(values, sweep)
    return values


def _migrate_progress(search: Values) -> None:
    """Name the winner of a search that had got as far as having one.

    In format 1, `tune.minutes` ended only the start of new trials, and fresh seeds chose the winner
    among the finalists: by the fewest failures, and then by the mean score.
    """
    tune, trials, n_rungs = search["tune"], search.get("trials", []), len(search["rungs"])
    if tune.get("minutes") and search.get("elapsed", 0) >= 60 * tune["minutes"]:
        tune |= {"minutes": None, "trials": max(len(trials), 1)}
    sign = -1 if search.get("minimize") else 1
    ended = [run for run in search.get("fresh", []) if run["scores"] or run["failure"]]

    def merit(trial: Values) -> tuple[list[float], list[float]]:
        runs = [run for run in ended if run["trial"] == trial["folder"]]
        scores = [run["scores"][0] for run in runs if run["scores"]]
        names = "value", "mean_return"
        means = [
            sign * statistics.mean(score[name] for score in scores) for name in names if scores
        ]
        on_fresh_seeds = [len(scores) / len(runs), *means] if scores else []
        return on_fresh_seeds, [sign * trial["scores"][-1][name] for name in names]

    def is_pending(trial: Values) -> bool:
        return len(trial.get("scores", [])) <= trial.get("rung", 0) and not trial.get("failure")

    finished = [t for t in trials if len(t.get("scores", [])) == n_rungs and not t.get("failure")]
    is_closed = len(trials) >= (tune.get("trials") or math.inf) and not any(map(is_pending, trials))
    if finished and is_closed:
        search["winner"] = max(finished, key=merit)["folder"]


def _migrate_optuna_sweeper(search: Values, sweeper: Values, jobs: list[Values]) -> None:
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


def _search_from_runs(sweep: SweepFolder, command: str) -> Values:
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
        trial: Values = {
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


def _add_keys_from_seed(values: Values, sweep: SweepFolder) -> None:
    """Add `from_seed` to the configurations that lack it, so that new seeds can be added."""
    search = values.get("search")
    jobs_by_words: dict[tuple[str, ...], list[Values]] = defaultdict(list)
    for job in values["jobs"]:
        words = [w for w in job["overrides"] if key_of(w) not in ("seed", "total_timesteps")]
        jobs_by_words[tuple(search["fixed"] if search else words)].append(job)
    for shared_words, jobs in jobs_by_words.items():
        configs = [job["config"] for job in jobs] + ([search["config"]] if search else [])
        if lacking := [config for config in configs if "from_seed" not in config]:
            # Only a job that has started has a .hydra/.
            stored = (_stored_keys_from_seed(RunFolder(sweep.path / j["folder"])) for j in jobs)
            from_seed = next((keys for keys in stored if keys is not None), None)
            if from_seed is None:
                from_seed = _composed_keys_from_seed(values, list(shared_words), jobs[0]["folder"])
            for config in lacking:
                config["from_seed"] = dict(from_seed)


def _composed_keys_from_seed(sweep: Values, words: list[str], job_name: str) -> Values:
    """Return `from_seed` as the sweep's YAML files give it today."""
    from rlx.config.resolver import Resolver  # Only these sweeps wait for Hydra's import.

    try:
        command = Command.of_line(sweep["command"])
        if config_dir := command.flags.get("--config-dir"):
            command.flags["--config-dir"] = os.path.join(sweep["working_dir"], config_dir)
        return Resolver(command).resolve(words).config.from_seed
    except InputError as error:
        message = (
            "Job %s: any values made from ${seed} are unknown, so added seeds keep this job's."
        )
        log.warning(message + " %s", job_name, error)
        return {}


# state.RANK.pt


def _migrate_state(old: Values, checkpoint: Path) -> Values:
    if "trainee" not in old:
        return old
    state = dict(old)
    state["trainer"] = _migrate_trainer(state.pop("trainee"))
    if "replay" in state and "replay_rows" not in state:
        n_envs = Run.open(checkpoint.parent.parent).record.config["n_envs"]
        state["replay_rows"] = state["trainer"]["global_step"] // n_envs
    return state


def _migrate_trainer(old: Values) -> Values:
    trainer = {
        "global_step": old["steps"],
        "agent": {new: old[key] for key, new in _AGENT_KEYS.items() if key in old},
    }
    if "games" in old:  # A parameter server has no environments.
        trainer["envs"] = _migrate_envs(old["games"])
        setup = {_SETUP_KEYS.get(key, key): value for key, value in old["setup"].items()}
        trainer["setup"] = {"kernel_version": 1, **setup, "sources": old.get("sources", {})}
    if "user" in old:
        if edits := old.get("edits"):
            # The fast paths of format 1 put this method on the model. No callback did.
            edits["code"].pop("model._excluded_save_params", None)
        trainer["user_code"] = {
            "states": old["user"],
            "as_built": old.get("as_built", {}),
            "edits": old.get("edits"),
            "fallback_reason": old.get("left_fast_paths"),
            "logger": old.get("logger", {}),
            "monitors": old.get("monitors"),
            "mid_rollout": old.get("mid_rollout", False),
            "replay_reshaped": old.get("replay_reshaped", False),
            "replay_sum": old.get("replay_sum"),
        }
    return trainer


def _migrate_envs(old: Values) -> Values:
    no_calls = {"entries": [], "next_number": 0, "number_at_seed": [0], "gap": None}
    # An empty trail says that the replay cannot be verified step by step.
    snapshots = [
        {"trail": None if snapshot["history"] is None else b"", **snapshot}
        for snapshot in old.get("snapshots", [{"history": None, "trail": b""}])
    ]
    return {"calls": no_calls, **old, "snapshots": snapshots}


# Code that a run did not record. This guess compares runs, so it cannot be made file by file.


def describe_unrecorded_code(runs: Sequence[Run]) -> list[Values]:
    """For each run, return the settings that stand for its unrecorded code, if it has any.

    Checkpoints have checksums of the user's source, and env.pkl has the environment's factory. If
    these equal those of a run that does record its code, that run's description holds for both.
    """
    if not any(run.record.code_unrecorded and _has_user_code(run.record) for run in runs):
        return [{} for _ in runs]
    evidence = [_code_evidence(run) if _has_user_code(run.record) else None for run in runs]
    descriptions: dict[str | None, list[Values]] = defaultdict(list)
    for run, found in zip(runs, evidence, strict=True):
        if not run.record.code_unrecorded:
            settings = settings_of(run.record)
            code = {key: settings[key] for key in settings if key.startswith(("code.", SOURCE))}
            for key in found, _family_digest(run):
                if code not in descriptions[key]:
                    descriptions[key].append(code)

    def describe(run: Run, found: str | None) -> Values:
        if found is None or not run.record.code_unrecorded:
            return {}
        if len(descriptions[found]) == 1:
            return descriptions[found][0]
        callbacks = "+".join(run.record.python_callbacks)
        return ({CALLBACKS: callbacks} if callbacks else {}) | {UNRECORDED: DIGEST + found}

    return list(map(describe, runs, evidence))


def _family_digest(run: Run) -> str:
    """Return a digest that only the jobs of a run's sweep share, or else its forks and copies."""
    if run.record.sweep:
        return digest(f"{run.record.working_dir} {run.record.sweep}")
    return digest(str(run.record.first_started or run.path))


def _has_user_code(record: RunRecord) -> bool:
    return bool(is_from_python(record) or record.python_callbacks or named_code(record.config))


def _code_evidence(run: Run) -> str:
    """Return a digest of what a run's folder shows of its code."""
    from rlx.runs.archive import unpickle  # Only these runs wait for Gymnasium's import.

    record = run.record
    if any(incident.cause is IncidentCause.SOURCE_EDITED for incident in record.incidents):
        return digest(str(record.started))  # The checkpoints show only the code after the edit.
    # Nothing shows the arguments of callbacks that were given from Python.
    if not record.python_callbacks and (checkpoints := list_checkpoints(run)):

        def load_as_data(path: Path) -> Values:
            with zipfile.ZipFile(path) as archive:
                name = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
                return unpickle(archive.read(name))

        with contextlib.suppress(Exception):  # A damaged pickle can raise anything.
            factory = digest(run.env_factory.read_bytes()) if is_from_python(record) else None
            trainer = checkpoints[-1].read_state(0, load_as_data)["trainer"]
            checksums = trainer["setup"]["sources"] | trainer["envs"]["snapshots"][0]["sources"]
            return digest(json.dumps([factory, checksums], sort_keys=True))
    return _family_digest(run)
