"""Changing the configuration of a saved run: which keys a resume or a fork may change."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

from rlx.config.environments import TASK_KEYS, PythonConfig, family_of
from rlx.config.hyperparameters import OffPolicyConfig
from rlx.config.rules import SLURM_KEYS, check_rules
from rlx.config.schema import HardwareConfig, TrainConfig, parse_config
from rlx.config.secrets import MASK, REFERENCE, concealed, masked
from rlx.config.trackers import chosen_trackers
from rlx.config.validation import defaults, flatten
from rlx.errors import InputError, suggest

SAFE = (
    "total_timesteps",
    "gradients_per_update",
    "max_staleness",
    "checkpoint",
    "eval",
    "video",
    "stop",
    "hardware",
    "env.replay",
    "name",
    "tags",
    "logger",
)
_NOTE = re.compile(r"algo\.(label|user_keys)|from_seed(\..*)?")
_DEVICES = {"auto": "auto", "cpu": "cpu", "gpu": "cuda"}


# With another value, a checkpoint's networks, statistics, buffer or logs would not fit.
_FIXED_BY_CHECKPOINT = re.compile(
    r"init|vecnormalize|normalize\.(obs|reward|obs_keys)"
    r"|env\.(id|game|scenario|info_keys|info_sums|adapt|action_repeat|frame_skip|frame_stack"
    r"|full_action_space)"
    r"|algo\.(policy|use_sde|lstm|optimize_memory_usage|replay_buffer_\w+(\..*)?)"
    r"|algo\.policy_kwargs\.(?!optimizer_).*"
)
_LEAVES_SCORES_ALONE = re.compile(
    r"name|tags|env\.(replay|info_keys|info_sums)|eval\.(every|episodes|n_envs)"
    r"|(logger|checkpoint|video)\b.*|hardware\.(?!ranks|nodes).*"
)


def changed_config(saved: TrainConfig, overrides: Mapping[str, Any]) -> TrainConfig:
    """A saved configuration under some overrides, checked as a new one would be."""
    values = saved.to_dict()
    known = flatten(values) | {"env": saved.env.name, "algo": saved.algo.name}
    if "hardware" in overrides:
        values["hardware"] |= _hardware_group(str(overrides["hardware"]))
    if "logger" in overrides:
        chosen = chosen_trackers(overrides["logger"])
        values["logger"] = {name: values["logger"].get(name, {}) | chosen[name] for name in chosen}
    changes = {}
    for key, value in overrides.items():
        if key in ("hardware", "logger") or (key in known and known[key] == value):
            continue
        if key in ("env", "algo", "env.family", "algo.name"):
            group = key.partition(".")[0]
            raise InputError(
                f"{group} cannot change in a run that goes on. Start one with `rlx train "
                f"{group}={value}`; init=RUN takes over the weights, if they fit."
            )
        if key == "zoo":
            raise InputError(f"zoo= is read when a run is made. Start one: rlx train zoo={value}")
        if key not in known and not key.startswith(
            ("hardware.sbatch", "eval.kwargs", "env.", "algo.", "callbacks.", "logger.")
        ):
            raise InputError(f"Unknown key {key}.{suggest(key, known)}")
        changes[key] = concealed(value, key)
        _assign(values, key, changes[key])
    _resolve(values, saved, overrides.keys(), changes)
    if saved.algo.user_keys is not None:
        typed = [key.removeprefix("algo.") for key in flatten(overrides) if key.startswith("algo.")]
        values["algo"]["user_keys"] = sorted({*saved.algo.user_keys, *typed})
    is_other_task = any(key in changes for key in TASK_KEYS)
    if is_other_task and "env.name" not in overrides:
        values["env"]["name"] = ""
    config = parse_config(values)
    check_rules(config)
    return with_env_of(saved, config)


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for each in sections:
        values = values.setdefault(each, {})
        if not isinstance(values, dict):
            raise InputError(f"Unknown key {key}: {each} has no keys under it.")
    values[name] = value


def _resolve(
    values: dict[str, Any], saved: TrainConfig, typed: Collection[str], changes: dict[str, Any]
) -> None:
    """Resolve the interpolations among the `changes`, and those that read a seed that changes."""
    kept = {
        key: text
        for key, text in values.pop("from_seed").items()
        if not any(f"{key}.".startswith(f"{each}.") for each in typed)
    }
    written = {key: value for key, value in changes.items() if "${" in str(value)}
    written |= kept if "seed" in changes else {}
    if written:
        from rlx.config.resolving import resolved_again

        if "seed" in changes:
            _check_repeatable(saved, kept)
        found, from_seed = resolved_again(values, written)
        kept |= from_seed
        for key, value in found.items():
            _assign(values, key, value)
    values["from_seed"] = kept


def _check_repeatable(saved: TrainConfig, from_seed: dict[str, Any]) -> None:
    """What else goes into a value that is made from the seed must be as it was."""
    from rlx.config.resolving import resolved_again

    values = saved.to_dict()
    del values["from_seed"]
    for key, value in resolved_again(values, from_seed)[0].items():
        _assign(values, key, value)
    for key in changed_keys(saved, parse_config(values)):
        raise InputError(
            f"{key} is made from the seed and from something that has changed since, such as an "
            f"environment variable: {', '.join(map(str, from_seed.values()))}. Set that back."
        )


def without_secrets(config: TrainConfig) -> TrainConfig:
    """An old run's configuration as a new run may store it."""
    return with_env_of(config, parse_config(concealed(config.to_dict())))


def with_env_of(saved: TrainConfig, config: TrainConfig) -> TrainConfig:
    """The configuration, with the factory of `saved` if its environment came from Python."""
    if isinstance(saved.env, PythonConfig):
        return with_factory(config, saved.env.pickled)
    return config


def with_factory(config: TrainConfig, pickled: bytes) -> TrainConfig:
    """The configuration, with its environment built by a pickled class or function."""
    keys: dict[str, Any] = {**vars(config.env), "family": "python", "pickled": pickled}
    return dataclasses.replace(config, env=PythonConfig(**keys))


def changed_keys(before: TrainConfig, after: TrainConfig) -> list[str]:
    """The keys that differ and alter what is learnt: those that only a fork may change."""
    old, new = (flatten(masked(each.to_dict())) for each in (before, after))
    keys = [key for key in old | new if old.get(key, {}) != new.get(key, {}) and not is_note(key)]
    # The user may declare that a variable of which rlx could not tell holds a secret.
    keys = [
        key
        for key in keys
        if REFERENCE.sub(MASK, str(old.get(key))) != new.get(key)
        or not REFERENCE.search(str(old.get(key)))
    ]
    return [key for key in keys if {key, key.partition(".")[0]}.isdisjoint([*SAFE, "env.name"])]


def alters_scores(key: str) -> bool:
    """Whether runs that differ in a key are different experiments."""
    return not (_LEAVES_SCORES_ALONE.fullmatch(key) or is_note(key))


def is_note(key: str) -> bool:
    """Whether a stored key only says where the values of others came from."""
    return bool(_NOTE.fullmatch(key))


def keys_fixed_by_checkpoint(before: TrainConfig, after: TrainConfig) -> list[str]:
    """The changed keys under which a fork has to start from step 0."""
    of_buffer = ["n_envs"] if isinstance(before.algo, OffPolicyConfig) else []
    if of_buffer and family_of(before.env).stacks_frames:
        of_buffer += ["fast", "algo._target_", "algo.n_steps", "algo.buffer_size"]
    elif getattr(before.algo, "replay_buffer_class", None):
        of_buffer += ["algo.buffer_size"]
    elif getattr(before.algo, "optimize_memory_usage", False):
        of_buffer += ["algo.buffer_size", "algo.n_steps"]
    changed = changed_keys(before, after)
    return [key for key in changed if key in of_buffer or _FIXED_BY_CHECKPOINT.fullmatch(key)]


def _hardware_group(choice: str) -> dict[str, Any]:
    if choice == "slurm":
        return {"launcher": "slurm"}
    if choice not in _DEVICES:
        raise InputError(f"Unknown hardware={choice}. The choices are auto, cpu, gpu and slurm.")
    here = {key: defaults(HardwareConfig)[key] for key in ("launcher", "nodes", *SLURM_KEYS)}
    return here | {"device": _DEVICES[choice], "gpus": None}
