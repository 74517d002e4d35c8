"""What a run was trained with at each step: its settings and code, and where they changed."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import platform
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rlx.config.algorithms import ALGORITHMS
from rlx.config.environments import FAMILIES, SUCCESS_KEY
from rlx.config.schema import SCHEDULE_KEYS, SECTIONS, TrainConfig, traits_of
from rlx.config.secrets import MASK, masked
from rlx.config.settings import defaults, flatten
from rlx.runs.checkpoints import Checkpoint
from rlx.runs.folder import PolicyFolder
from rlx.runs.record import (
    CALLBACKS,
    ENV,
    SOURCE,
    Change,
    RunRecord,
)
from rlx.runs.run import Run
from rlx.system.user_code import digest, is_library, source_digests

# module:Name or module.Name. One of the two groups is the module.
_IMPORT_PATH = re.compile(r"([^\W\d][\w.]*):[\w./-]+|([^\W\d][\w.]*)\.[^\W\d]\w*")
_LIBRARIES = (
    "rlx",
    "stable-baselines3",
    "sb3-contrib",
    "torch",
    "gymnasium",
    "ale-py",
    "mujoco",
    "numpy",
)


# Settings


def settings_of(record: RunRecord) -> dict[str, Any]:
    """Return a run's settings and the description of its code, under dotted keys.

    Secrets are masked, and a key that the record lacks has its default.
    """
    config = masked(record.config)
    from_seed = config.pop("from_seed", None) or {}
    # A value that is derived from ${seed} is one setting, whatever the seed.
    derived = tuple(f"{key}." for key in from_seed)
    settings = {
        key: value
        for key, value in flatten(_with_defaults(config)).items()
        if not (key == "tuned_by" or traits_of(key).is_note or key.startswith(derived))
    }
    settings |= from_seed
    if info_keys := settings.get("env.info_keys"):
        # rlx adds this key by itself, so it tells no two runs apart.
        settings["env.info_keys"] = [key for key in info_keys if key != SUCCESS_KEY]
    settings["algo.label"] = algo_label(record.config)
    sources = {SOURCE + module: value for module, value in record.sources.items()}
    return settings | record.python_code | sources


def _with_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    def filled(values: Mapping[str, Any], section: type | None) -> dict[str, Any]:
        usual = defaults(section) if section else {}
        return {**values, **{key: value for key, value in usual.items() if key not in values}}

    family = FAMILIES.get(config.get("env", {}).get("family"))
    algorithm = ALGORITHMS.get(config.get("algo", {}).get("name"))
    sections = SECTIONS | {
        "env": family.config if family else None,
        "algo": algorithm.config if algorithm else None,
    }
    parts = {name: filled(config.get(name, {}), section) for name, section in sections.items()}
    return filled({**config, **parts}, TrainConfig)


def algo_label(config: Mapping[str, Any]) -> str | None:
    """Return the choice of `algo` that the user typed, which may be a YAML file of their own."""
    algo = config.get("algo", {})
    return algo.get("label") or algo.get("name")


def comparable_value(value: object) -> object:
    """Return a setting's value, or None for an empty group and for a secret, which may rotate."""
    return None if value == {} or value == MASK else value


# Prioritised replay raises this to 1 over the budget.
BETA_KEY = "algo.replay_buffer_kwargs.beta"


def budget_schedules(settings: Mapping[str, Any]) -> list[str]:
    """Return the keys whose values follow the fraction of `total_timesteps` that is spent."""
    keys = [f"algo.{name}" for name in SCHEDULE_KEYS]
    schedules = [key for key in keys if isinstance(settings.get(key), str)]
    first, last = (settings.get(f"algo.exploration_{end}_eps") for end in ("initial", "final"))
    if first != last and not settings.get("algo.noisy"):
        decay_steps = settings["algo.exploration_fraction"] * settings["total_timesteps"]
        if decay_steps > 1:
            schedules.append("algo.exploration_fraction")
    buffer = str(settings.get("algo.replay_buffer_class"))
    has_priorities = settings.get("algo.prioritized", buffer.endswith("PrioritizedReplayBuffer"))
    if has_priorities and settings.get(BETA_KEY) != 1:
        schedules.append(BETA_KEY)
    return schedules


def may_follow_budget(settings: Mapping[str, Any]) -> bool:
    """Return whether training may depend on the budget: by a schedule, a subclass or a callback."""
    has_callbacks = any(key.startswith(("callbacks.", CALLBACKS)) for key in settings)
    return bool(budget_schedules(settings) or settings.get("algo._target_") or has_callbacks)


# Code and weights


@functools.cache
def library_versions() -> dict[str, str]:
    """Return the versions of Python, of rlx and of the libraries that compute a run."""
    versions = {"python": platform.python_version()}
    for package in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def named_code(config: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the import paths in a run's settings that may be the user's, each with its module."""
    env = config.get("env", {})
    places = [env.get("id"), env.get("wrappers"), config.get("algo"), config.get("callbacks")]
    # In the arguments of a library's environment, a text such as "ant.xml" is a file.
    if _import_paths(env.get("id")):
        places += [env.get("kwargs"), config.get("eval", {}).get("kwargs")]
    return _import_paths(places)


def _import_paths(value: object) -> list[tuple[str, str]]:
    matches = filter(None, map(_IMPORT_PATH.fullmatch, _strings_in(value)))
    found = [(match[0], match[1] or match[2]) for match in matches]
    return [(path, module) for path, module in found if not is_library(module)]


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings_in([*value.keys(), *value.values()])
    elif isinstance(value, list):
        for item in value:
            yield from _strings_in(item)


def current_sources(record: RunRecord) -> dict[str, str]:
    """Return the digests of the user's modules that the run would be trained with now."""
    modules = [module for _, module in named_code(record.config) if module != "__main__"]
    return source_digests([*modules, *record.python_modules], record.working_dir)


def weights_digest(policy: PolicyFolder) -> str | None:
    """Return a digest of a saved policy's weights and statistics, or None if it is unreadable."""
    try:
        with zipfile.ZipFile(policy.model) as archive:
            names = [name for name in archive.namelist() if name.endswith("policy.pth")]
            digests = [digest(archive.read(name)) for name in names]
        others = [path for path in policy.policy_files() if path != policy.model]
        return digest("".join([*digests, *(digest(path.read_bytes()) for path in others)]))
    except (OSError, zipfile.BadZipFile):
        return None


# Changes


def continued(record: RunRecord, run: Run, checkpoint: Checkpoint | None) -> RunRecord:
    """Return `record` with today's sources, and with its changes since a checkpoint of `run`.

    For a resume, `record` is the run's own with the new settings. For a fork, `run` is the parent.
    """
    saved = (checkpoint.read_record() or run.record) if checkpoint else None
    if (saved and saved.code_unrecorded) or _has_undescribed_env(record):
        # Nothing says what the code was up to here, so today's must not stand for the whole run.
        record = dataclasses.replace(record, code_unrecorded=True, sources={}, python_code={})
    else:
        record = dataclasses.replace(record, code_unrecorded=False, sources=current_sources(record))
    if not (checkpoint and saved):
        return dataclasses.replace(record, changes=[])
    earlier = [change for change in saved.changes if change.step <= checkpoint.step]
    return dataclasses.replace(
        record, changes=earlier + differences(saved, record, checkpoint.step)
    )


def _has_undescribed_env(record: RunRecord) -> bool:
    return is_from_python(record) and not any(key.startswith(ENV) for key in record.python_code)


def is_from_python(record: RunRecord) -> bool:
    """Return whether a run's environment was given to `rlx.train` as a class or a function."""
    return record.config.get("env", {}).get("family") == "python"


def differences(before: RunRecord, after: RunRecord, step: int) -> list[Change]:
    """Return a `Change` at `step` for each setting or piece of code that differs and matters."""
    old, new = settings_of(before), settings_of(after)
    return [
        Change(step, key, old.get(key))
        for key in old | new
        if comparable_value(old.get(key)) != comparable_value(new.get(key))
        if traits_of(key).affects_scores and traits_of(key).tracked_in_history
    ]


def config_at_fork(fork: Run) -> TrainConfig:
    """Return the settings under which a fork's first checkpoint was made. Opens its ancestors."""
    assert fork.record.parent is not None
    parent = Run.open(Path(fork.record.parent.path))
    is_inherited = parent.record.is_fork_at(fork.record.parent.step)
    return config_at_fork(parent) if is_inherited else parent.config
