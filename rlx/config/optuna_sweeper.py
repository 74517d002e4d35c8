"""Turning a command for Hydra's Optuna sweeper into the `rlx tune` command that replaces it.

rlx does not run that sweeper. Placeholders under its names let a search file be composed, so that
the refusal can spell out the search, and `rlx tune +search=NAME` can take the file's space.
"""

import os
import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, cast

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rlx.config.settings import flatten
from rlx.config.sweeps import UNTUNABLE_KEYS
from rlx.config.words import Command, as_word, key_of, masked_word
from rlx.errors import InputError

if TYPE_CHECKING:
    from rlx.config.resolver import Resolver

_SAMPLER_KEYS = ("hydra/sweeper/sampler", "hydra.sweeper.sampler")
_KEYS_WITHOUT_COUNTERPART = ("storage", "study_name", "max_failure_rate", "custom_search_space")
# The space that `+search=ppo` stands for.
_PPO_SPACE = {
    "algo.learning_rate": "tag(log,interval(1e-5,3e-3))",
    "algo.ent_coef": "tag(log,interval(1e-6,3e-2))",
    "algo.gamma": "0.98,0.99,0.995",
    "algo.gae_lambda": "interval(0.8,1.0)",
    "algo.n_epochs": "5,10,20",
}
# The config files that a search refers to, by their path. Nothing runs under these names.
SWEEPER_PLACEHOLDERS: dict[str, dict[str, Any]] = {
    "hydra/sweeper/optuna": {
        "defaults": ["_self_", {"sampler": "tpe"}],
        "_target_": "OptunaSweeper",
        "n_trials": 20,
        **dict.fromkeys(["n_jobs", "direction", "params", "search_space"]),
        **dict.fromkeys(_KEYS_WITHOUT_COUNTERPART),
    },
    **{
        f"hydra/sweeper/sampler/{name}": {}
        for name in ("tpe", "motpe", "random", "grid", "cmaes", "nsgaii")
    },
    "search/ppo": {
        "_package_": "_global_",
        "defaults": [{"override /algo": "ppo"}, {"override /hydra/sweeper": "optuna"}],
        "hydra": {"sweeper": {"params": _PPO_SPACE}},
    },
}


def without_sampler_keys(overrides: list[str]) -> list[str]:
    """Drop the overrides of the sweeper's sampler, whose keys the placeholders lack."""
    return [word for word in overrides if not key_of(word).startswith(_SAMPLER_KEYS)]


def uses_optuna_sweeper(tree: DictConfig) -> bool:
    """Return True if the command line or a YAML file has chosen Optuna as Hydra's sweeper."""
    return "OptunaSweeper" in tree.hydra.sweeper._target_


def sweeper_space(tree: DictConfig) -> list[str]:
    """Return the space in `hydra.sweeper.params`, or else in `search_space`, as overrides."""
    sweeper = cast(dict[str, Any], OmegaConf.to_container(tree.hydra.sweeper))
    for name in "params", "search_space":
        if not isinstance(sweeper.get(name), dict | None):
            raise InputError(f"hydra.sweeper.{name} must map each key to its values.")
    if sweeper.get("params") is None:
        specs = sweeper.get("search_space") or {}
        return [f"{key}={_sweep_expression(key, spec)}" for key, spec in specs.items()]
    return [
        f"{key}={values if isinstance(values, str) else as_word(values)}"
        for key, values in flatten(sweeper["params"]).items()
    ]


def refuse_optuna_sweeper(command: Command, resolver: "Resolver", tree: DictConfig) -> None:
    """Raise an InputError with the equivalent `rlx tune` command, if `rlx train` asks to search."""
    # With hydra.mode=RUN, a search file only gives its other settings to a single run.
    is_one_run = tree.hydra.mode is RunMode.RUN and "--multirun" not in command.flags
    if not uses_optuna_sweeper(tree) or is_one_run or command.only_shows:
        return
    overrides = _overrides_for_tune(command, resolver, tree)
    searched = [key for key, word in overrides.items() if len(resolver.choices(word)) > 1]
    lines = ["Hydra's Optuna sweeper is not supported: rlx tune replaces it. Nothing was started."]
    if lacking := _settings_without_counterpart(command, tree, searched):
        lines.append(f"rlx tune has no counterpart of: {', '.join(lacking)}.")
    has_launcher = not tree.hydra.launcher._target_.endswith("BasicLauncher")
    if has_launcher and "hydra/launcher" not in map(key_of, command.overrides):
        lines.append("Remove hydra/launcher and its keys from your YAML files first.")
    tune_words = _tune_words(tree, has_space=bool(searched), has_hardware="hardware" in overrides)
    lines += [
        "The command below runs this search. Without its tune.rungs=1 and tune.seeds=0, it would "
        "also pause weak trials early and test the winner on new seeds.",
        shlex.join(["rlx", "tune", *command.file_flags, *overrides.values(), *tune_words]),
    ]
    raise InputError("\n".join(lines))


def _overrides_for_tune(command: Command, resolver: "Resolver", tree: DictConfig) -> dict[str, str]:
    """Return the space and the typed words that `rlx tune` takes too, by their keys."""
    dropped = ("hydra/sweeper", "hydra.sweeper", "hydra/launcher", "hydra.launcher", "hydra.mode")
    typed = [word for word in command.overrides if not key_of(word).startswith(dropped)]
    config_dir = command.flags.get("--config-dir")
    has_own_ppo_file = config_dir and os.path.exists(os.path.join(config_dir, "search", "ppo.yaml"))
    if "+search=ppo" in typed and not has_own_ppo_file:
        typed = ["algo=ppo", *(word for word in typed if word != "+search=ppo")]
    try:
        resolver.resolve([value for word in typed for value in resolver.choices(word)[:1]])
    except InputError:
        typed.append("hydra/sweeper=optuna")  # A file sets its keys without choosing it.
    return {key_of(word): word for word in [*map(masked_word, sweeper_space(tree)), *typed]}


def _tune_words(tree: DictConfig, *, has_space: bool, has_hardware: bool) -> list[str]:
    """Return the keys of `rlx tune` that stand for the sweeper's and the launcher's."""

    def value_of(key: str) -> object:
        return OmegaConf.select(tree, key, throw_on_resolution_failure=False)

    tune = {"tune.trials": value_of("hydra.sweeper.n_trials"), "tune.rungs": 1, "tune.seeds": 0}
    if has_space:
        tune["tune.space"] = "[]"
    if value_of("parallel") is None:
        n_jobs = value_of("hydra.sweeper.n_jobs") or value_of("hydra.launcher.n_jobs") or 1
        tune["parallel"] = "auto" if n_jobs == -1 else n_jobs
    if tree.hydra.launcher._target_.endswith("SlurmLauncher"):
        tune["hardware.launcher" if has_hardware else "hardware"] = "slurm"
    return [f"{key}={value}" for key, value in tune.items()]


def _settings_without_counterpart(
    command: Command, tree: DictConfig, searched: list[str]
) -> list[str]:
    """Return the names of the settings that `rlx tune` lacks. A value could hold a password."""
    sweeper = cast(dict[str, Any], OmegaConf.to_container(tree.hydra.sweeper))
    names = [f"hydra.sweeper.{key}" for key in _KEYS_WITHOUT_COUNTERPART if sweeper.get(key)]
    typed = list(map(key_of, command.overrides))
    sampler = tree.hydra.runtime.choices.get("hydra/sweeper/sampler", "tpe")
    has_sampler_keys = sweeper.get("sampler") or any(key.startswith(_SAMPLER_KEYS) for key in typed)
    if sampler != "tpe" or has_sampler_keys:
        names.append("the sampler's settings (rlx tune has its own)")
    if "hydra.sweeper.direction" in typed and str(sweeper["direction"]).lower() == "minimize":
        names.append("hydra.sweeper.direction=minimize (rlx tune maximises the score)")
    names += [
        f"searching over {key} (give it one value)" for key in searched if key in UNTUNABLE_KEYS
    ]
    launcher_keys = [key for key in typed if key.startswith("hydra.launcher.")]
    return names + [key for key in launcher_keys if key != "hydra.launcher.n_jobs"]


def _sweep_expression(key: str, spec: Mapping[str, Any]) -> str:
    """Write one entry of `hydra.sweeper.search_space` in Hydra's sweep syntax."""
    try:
        if spec["type"] == "categorical":
            return ",".join(map(as_word, spec["choices"]))
        number = {"int": int, "float": float}[spec["type"]]
        low, high = number(spec["low"]), number(spec["high"])
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"hydra.sweeper.search_space.{key} needs type: categorical with choices, or type: int "
            "or float with low and high."
        ) from None
    if spec.get("step") and not spec.get("log"):
        return f"range({low},{high},{number(spec['step'])})"
    interval = f"{spec['type']}(interval({low},{high}))"
    return f"tag(log,{interval})" if spec.get("log") else interval
