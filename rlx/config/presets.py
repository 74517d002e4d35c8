"""The choices of `env=`: presets and Gymnasium ids, and offering Hydra their tuned values."""

import functools
import importlib.resources
import json
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from rlx.config.suites import env_keys, is_id
from rlx.config.tuned import shipped_values, zoo_values
from rlx.system.console import warn_once


def offer_id(env_id: str) -> None:
    """Make a Gymnasium id a choice of `env=`. A user's file of the same name still wins."""
    base, keys = env_keys(env_id)
    _store(f"env/{env_id}", {"defaults": [f"/env/{base}", "_self_"], "env": keys})


def offer_tuned_values(composed: DictConfig) -> None:
    """Store the values that conf/config.yaml looks up for a configuration's choices."""
    choices, zoo = composed.hydra.runtime.choices, composed.get("zoo")
    algo, family, choice = (choices.get(key) for key in ("algorithm@algo", "family@env", "env"))
    env_id = choice if is_id(str(choice)) else _presets().get(choice, {}).get("id")
    if zoo:
        keys: Any = OmegaConf.to_container(composed.env)
        values = zoo_values(str(zoo), algo, family, str(env_id or keys.get("id", choice)))
    else:
        values = shipped_values(algo, family, env_id, choice)
    _store(f"tuned/values/{algo}/{family}/{choice}", _replaceable(values))


def _replaceable(values: dict[str, Any]) -> dict[str, Any]:
    """Hydra cannot put a dict in place of a list, unless that list is built late."""
    options = values.get("algo", {}).get("policy_kwargs")
    if not isinstance(options, dict) or not isinstance(options.get("net_arch"), list | dict):
        return values
    layers = json.dumps(options["net_arch"]).replace('"', "")
    options = options | {"net_arch": f"${{oc.create:{layers}}}"}
    return values | {"algo": values["algo"] | {"policy_kwargs": options}}


def _store(path: str, node: dict[str, Any]) -> None:
    group, _, name = path.rpartition("/")
    ConfigStore.instance().store(name, node, group=group, package="_global_")


def without_other_tasks_preset(composed: DictConfig, overrides: list[str]) -> list[str]:
    """The overrides, changed if `env.id` or `env.game` has replaced the task of a preset."""
    choice, name = composed.hydra.runtime.choices.env, OmegaConf.select(composed, "env.name")
    is_named = any(each.lstrip("+").startswith("env.name=") for each in overrides)
    preset = _preset(choice) or (None if is_named else _presets().get(name))
    if not preset:
        return overrides
    key = "game" if "game" in preset else "id"
    task = OmegaConf.select(composed, f"env.{key}")
    if task is None or str(task).rpartition(":")[2] == preset[key].rpartition(":")[2]:
        return overrides
    if is_id(choice) and not any(each.lstrip("+").startswith(f"env.{key}=") for each in overrides):
        return overrides  # a file of the user's has such a name
    if not _preset(choice):
        # A file of the user's has inherited the preset's name, and none of its tuned values.
        return [*overrides, f"env.name='${{env.{key}}}'"]
    family = preset.get("defaults", ["gym"])[0]
    if any(each.startswith("env=") for each in overrides):
        warn_once(f"env.{key}={task} is not {choice}, so it trains as env={family}.")
    return [f"env={family}", *(each for each in overrides if not each.startswith("env="))]


def _preset(choice: str | None) -> dict[str, Any]:
    """The keys of a choice that stands for one task, and else none."""
    if choice and is_id(choice):
        base, keys = env_keys(choice)
        return {"defaults": [base]} | keys
    return _presets().get(str(choice), {})


@functools.cache
def _presets() -> dict[str, dict[str, Any]]:
    """The shipped files that stand for one task each."""
    files = importlib.resources.files("rlx.conf").joinpath("env").iterdir()
    found = [yaml.safe_load(each.read_bytes()) for each in files if each.name.endswith(".yaml")]
    return {each["name"]: each for each in found if "name" in each and {"id", "game"} & {*each}}
