"""Keeping one environment's name and tuned values from reaching another."""

import functools
import importlib.resources
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf

from rlx.system.console import warn_once


def without_other_tasks_preset(composed: DictConfig, overrides: list[str]) -> list[str]:
    """The overrides, changed if `env.id` or `env.game` has replaced the task of a preset."""
    choice, name = composed.hydra.runtime.choices.env, OmegaConf.select(composed, "env.name")
    is_named = any(each.lstrip("+").startswith("env.name=") for each in overrides)
    preset = _presets().get(choice) or (None if is_named else _presets().get(name))
    if not preset:
        return overrides
    key = "game" if "game" in preset else "id"
    task = OmegaConf.select(composed, f"env.{key}")
    if task is None or str(task).rpartition(":")[2] == preset[key]:
        return overrides
    if choice not in _presets():
        # A file of the user's has inherited the preset's name, and none of its tuned values.
        return [*overrides, f"env.name='${{env.{key}}}'"]
    family = preset.get("defaults", ["gym"])[0]
    if any(each.startswith("env=") for each in overrides):
        warn_once(f"env.{key}={task} is not {choice}, so it trains as env={family}.")
    return [f"env={family}", *(each for each in overrides if not each.startswith("env="))]


@functools.cache
def _presets() -> dict[str, dict[str, Any]]:
    """The shipped files that stand for one task each."""
    files = importlib.resources.files("rlx.conf").joinpath("env").iterdir()
    found = [yaml.safe_load(each.read_bytes()) for each in files if each.name.endswith(".yaml")]
    return {each["name"]: each for each in found if "name" in each and {"id", "game"} & {*each}}
