"""Changing the config of a stored run, and finding out what a resume or a fork may change."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from rlx.config.algorithms import OffPolicyConfig, uses_priorities
from rlx.config.environments import PythonConfig, family_of
from rlx.config.rules import check_rules
from rlx.config.schema import (
    NEEDS_SLURM,
    TASK_KEYS,
    HardwareConfig,
    Origin,
    TrainConfig,
    chosen_trackers,
    parse_config,
    traits_of,
)
from rlx.config.secrets import MASK, REFERENCE, concealed, masked
from rlx.config.settings import default_of, flatten
from rlx.errors import InputError, suggest

# The device that each local choice of `hardware=` stands for, as in conf/hardware.
_DEVICES = {"auto": "auto", "cpu": "cpu", "gpu": "cuda"}


def changed_config(saved: TrainConfig, overrides: Mapping[str, Any]) -> TrainConfig:
    """Return a stored config with new values for some dotted keys, checked as a new one is."""
    values = saved.to_dict()
    current = flatten(values) | {"env": saved.env.name, "algo": saved.algo.name}
    if "hardware" in overrides:
        values["hardware"] |= _hardware_keys(str(overrides["hardware"]))
    if "logger" in overrides:
        chosen = chosen_trackers(overrides["logger"])
        values["logger"] = {name: values["logger"].get(name, {}) | chosen[name] for name in chosen}
    changes = {}
    for key, value in overrides.items():
        is_unchanged = key in current and current[key] == value
        if key not in ("hardware", "logger") and not is_unchanged:
            _check_may_change(key, value, current)
            changes[key] = concealed(value, key)
            _assign(values, key, changes[key])
    _interpolate_changes(values, saved, overrides.keys(), changes)
    typed = flatten(overrides)
    if saved.algo.user_keys is not None:
        algo_keys = [key.removeprefix("algo.") for key in typed if key.startswith("algo.")]
        values["algo"]["user_keys"] = sorted({*saved.algo.user_keys, *algo_keys})
    if any(key in changes for key in TASK_KEYS) and "env.name" not in overrides:
        values["env"]["name"] = ""  # so that it is named after the new task
    values["origins"] = {key: Origin.USER for key in typed if key not in ("env", "algo")}
    config = parse_config(values)
    check_rules(config)
    return with_env_of(saved, config)


def _check_may_change(key: str, value: Any, known: Collection[str]) -> None:
    if key in ("env", "algo", "env.family", "algo.name"):
        group = key.partition(".")[0]
        raise InputError(
            f"{group} cannot change in a run that goes on. Start one with `rlx train "
            f"{group}={value}`; init=RUN takes over the weights, if they fit."
        )
    if key in ("recipe", "zoo"):
        raise InputError(f"{key}= is read when a run is made. Start one: rlx train {key}={value}")
    # For a new key in these sections, `parse_config` has the better message.
    is_checked_later = key.startswith(("env.", "algo.", "logger."))
    if key not in known and not is_checked_later and not traits_of(key).free_form:
        raise InputError(f"Unknown key {key}.{suggest(key, known)}")


def _hardware_keys(choice: str) -> dict[str, Any]:
    """Return the keys that `hardware=CHOICE` changes in a stored run."""
    if choice == "slurm":
        return {"launcher": "slurm"}
    if choice not in _DEVICES:
        raise InputError(f"Unknown hardware={choice}. The choices are auto, cpu, gpu and slurm.")
    # The run comes to this machine, so it drops whatever it asked of SLURM.
    local = {
        field.name: default_of(field)
        for field in dataclasses.fields(HardwareConfig)
        if field.metadata["needs"] is NEEDS_SLURM or field.name in ("launcher", "nodes", "gpus")
    }
    return local | {"device": _DEVICES[choice]}


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        values = values.setdefault(parent, {})
        if not isinstance(values, dict):
            raise InputError(f"Unknown key {key}: {parent} has no keys under it.")
    values[name] = value


def _interpolate_changes(
    values: dict[str, Any], saved: TrainConfig, typed: Collection[str], changes: dict[str, Any]
) -> None:
    """Resolve `${...}` in the changes. If the seed changes, redo the values made from it too."""
    from_seed = {
        key: text
        for key, text in values.pop("from_seed").items()
        if not any(f"{key}.".startswith(f"{typed_key}.") for typed_key in typed)
    }
    templates = {key: value for key, value in changes.items() if "${" in str(value)}
    if "seed" in changes and from_seed:
        _check_only_seed_differs(saved, from_seed)
        templates |= from_seed
    values["from_seed"] = from_seed | _fill_in(values, templates)


def _fill_in(values: dict[str, Any], templates: dict[str, Any]) -> dict[str, Any]:
    """Set keys to the values of their templates. Return the templates that read the seed."""
    if not templates:
        return {}
    from rlx.config.interpolation import interpolate_stored  # OmegaConf is slow to import

    found, from_seed = interpolate_stored(values, templates)
    for key, value in found.items():
        _assign(values, key, value)
    return from_seed


def _check_only_seed_differs(saved: TrainConfig, from_seed: dict[str, Any]) -> None:
    """Raise unless the templates still give the stored values at the stored seed."""
    values = saved.to_dict()
    del values["from_seed"]
    _fill_in(values, from_seed)
    if changed := changed_keys(saved, parse_config(values)):
        raise InputError(
            f"{changed[0]} is made from the seed and from something that has changed since, such "
            f"as an environment variable: {', '.join(map(str, from_seed.values()))}. Set that back."
        )


def without_secrets(config: TrainConfig) -> TrainConfig:
    """Return the config with a reference in place of each secret that is written out in it."""
    return with_env_of(config, parse_config(concealed(config.to_dict())))


def with_env_of(saved: TrainConfig, config: TrainConfig) -> TrainConfig:
    """Give `config` the pickled environment of `saved`, if it has one. `to_dict` drops that."""
    if isinstance(saved.env, PythonConfig):
        return with_factory(config, saved.env.pickled)
    return config


def with_factory(config: TrainConfig, pickled: bytes) -> TrainConfig:
    """Return the config with its environment built by a pickled class or function."""
    keys: dict[str, Any] = {**vars(config.env), "family": "python", "pickled": pickled}
    return dataclasses.replace(config, env=PythonConfig(**keys))


def changed_keys(before: TrainConfig, after: TrainConfig) -> list[str]:
    """Return the keys that differ and that only a fork may change."""
    old, new = (flatten(masked(config.to_dict())) for config in (before, after))
    return [
        key
        for key in old | new
        if old.get(key, {}) != new.get(key, {})
        and not (traits_of(key).resumable or traits_of(key).is_note)
        and not _is_declared_secret(old.get(key), new.get(key))
    ]


def _is_declared_secret(old: Any, new: Any) -> bool:
    """Return True if text that rlx pinned by a digest now comes from a secret's variable."""
    return bool(REFERENCE.search(str(old))) and REFERENCE.sub(MASK, str(old)) == new


def keys_fixed_by_checkpoint(before: TrainConfig, after: TrainConfig) -> list[str]:
    """Return the changed keys under which a fork has to start from step 0."""
    buffer_keys = _replay_buffer_keys(before)
    return [
        key
        for key in changed_keys(before, after)
        if key in buffer_keys or traits_of(key).fixed_by_checkpoint
        if not key.startswith("algo.policy_kwargs.optimizer_")  # the weights fit any optimiser
    ]


def _replay_buffer_keys(config: TrainConfig) -> list[str]:
    """Return the keys that decide the layout of this run's replay buffer."""
    algo = config.algo
    if not isinstance(algo, OffPolicyConfig):
        return []
    if family_of(config.env).stacks_frames:
        return ["n_envs", "algo.buffer_size", "algo.n_steps", "fast", "algo._target_"]
    if algo.replay_buffer_class or uses_priorities(algo):
        return ["n_envs", "algo.buffer_size"]
    if algo.optimize_memory_usage:
        return ["n_envs", "algo.buffer_size", "algo.n_steps"]
    return ["n_envs"]
