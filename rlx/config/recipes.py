"""The recipe: whose values a run gets for the keys that the user leaves unset.

| `recipe=` | A known task gets | Any other gets |
|---|---|---|
| rlx | Its entry in conf/recipe.yaml, or else as under zoo | The values of general_recipe.py |
| zoo | Its entry in conf/tuned/ALGO.yaml | The defaults |
| sb3 | The defaults | The defaults |

The user's RL Zoo file, `zoo=FILE`, takes the place of all three.
"""

import dataclasses
import functools
import importlib.resources
from collections.abc import Mapping
from typing import Any

import yaml

from rlx.config.algorithms import ALGORITHMS
from rlx.config.environments import FAMILIES, env_keys, is_id
from rlx.config.schema import Origin
from rlx.config.settings import merged
from rlx.config.zoo import entry_name, zoo_values

_FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # ten times as quick
_NOT_IN_SB3 = "a3c", "ba3c"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that decides which tuned values a run gets."""

    name: str  # what follows `recipe=`
    algo: str
    family: str
    env_choice: str  # what follows `env=`
    env_id: str | None
    zoo_file: str | None

    @property
    def origin(self) -> Origin:
        """Who the values count as set by."""
        return Origin.USER if self.zoo_file else Origin.RECIPE

    @property
    def looks_at_task(self) -> bool:
        """Whether it is rlx's own, for an environment whose spaces and masks could be any."""
        is_gymnasium = self.family in FAMILIES and FAMILIES[self.family].is_gymnasium
        return self.name == "rlx" and is_gymnasium and not self.zoo_file

    @property
    def is_general(self) -> bool:
        """Whether the general recipe completes `values`."""
        has_zoo_entry = self._find(shipped_table(self.algo)) is not None
        return self.looks_at_task and (bool(self._find(_own_table(self.algo))) or not has_zoo_entry)

    @property
    def may_be_data_efficient(self) -> bool:
        """Whether a small budget adds the values of data-efficient Rainbow."""
        is_rainbow_on_atari = self.algo == "rainbow" and self.family == "atari"
        return is_rainbow_on_atari and self.name == "rlx" and not self.zoo_file

    def values(self) -> dict[str, Any]:
        """Return the values that do not depend on a look at the environment, nested."""
        if self.zoo_file:
            task = self.env_id or self.env_choice
            always = shipped_table(self.algo).get("always", {})
            return merged(always, zoo_values(self.zoo_file, self.family, task))
        table, own_table = shipped_table(self.algo), _own_table(self.algo)
        entry = default_entry(self.name, self.algo)
        if self.is_general and (name := self._find(own_table)):
            entry = merged(entry, {"tuned_by": f"rlx's recipe, entry {name}"} | own_table[name])
        elif self.name != "sb3" and (name := self._find(table)):
            entry = {"tuned_by": f"RL Zoo 2.9.2, entry {name}"} | table[name]
        if self._task_family != self.family:
            entry = merged(entry, {"env": {"family": self._task_family}})
        always = table.get("always", {})
        if self.is_general:  # Its copies follow the environment, and its evaluations the budget.
            always = {key: always[key] for key in always if key not in ("n_envs", "eval")}
        return merged(always, entry)

    @property
    def _task_family(self) -> str:
        """The family, where `env=gym env.id=Hopper-v5` counts as `env=Hopper-v5` does."""
        is_mujoco = self.family == "gym" and self.env_id and env_keys(self.env_id)[0] == "mujoco"
        return "mujoco" if is_mujoco else self.family

    def _find(self, table: Mapping[str, Any]) -> str | None:
        """Return the name of a table's entry for the id, or else for the preset or the family."""
        by_id = entry_name(self.env_id, table) if self.env_id and is_id(self.env_id) else None
        preset = None if is_id(self.env_choice) else self.env_choice
        return next((name for name in (by_id, preset, self._task_family) if name in table), None)


def default_entry(recipe: str, algo: str) -> dict[str, Any]:
    """Return the values that a task without an entry gets in place of SB3's defaults."""
    has_sb3_defaults = recipe == "sb3" and algo not in _NOT_IN_SB3
    return {} if has_sb3_defaults else shipped_table(algo).get("default", {})


@functools.cache
def shipped_table(algo: str) -> dict[str, Any]:
    """Return the entries of conf/tuned/ALGO.yaml by name. An algorithm needs no such file."""
    return _by_name(_read_shipped(f"tuned/{algo}.yaml"))


@functools.cache
def _own_table(algo: str) -> dict[str, Any]:
    return _by_name(_read_shipped("recipe.yaml").get(algo, {}))


def _read_shipped(name: str) -> dict[str, Any]:
    file = importlib.resources.files("rlx.conf").joinpath(name)
    return yaml.load(file.read_bytes(), _FAST_LOADER) if file.is_file() else {}


def _by_name(entries: dict[str, Any]) -> dict[str, Any]:
    """Split the keys that list several names, as in "a, b"."""
    return {name: entry for names, entry in entries.items() for name in names.split(", ")}


def tuned_ids() -> list[str]:
    """Return the Gymnasium ids that have an entry for some algorithm."""
    return sorted({name for algo in ALGORITHMS for name in shipped_table(algo) if is_id(name)})
