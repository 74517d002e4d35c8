"""A search's space: reading it, centring it on the recipe, and spreading settings over it.

A space maps each searched key to its values in Hydra's sweep syntax, such as `interval(0.9,1)`.
"""

import importlib.resources
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, RangeSweep, Transformer
from omegaconf._utils import get_yaml_loader

from rlx.config.settings import flatten
from rlx.config.sources import read_yaml
from rlx.config.sweeps import SHIPPED_SPACE
from rlx.config.words import as_word, hydra_spelling, key_of, parse_value
from rlx.errors import InputError

# A value for each searched key. Strings are in Hydra's override grammar.
Params = dict[str, Any]

_VALUES_PER_LADDER = 5


def space_overrides(names: Sequence[str], defaults: Mapping[str, Any] | None) -> list[str]:
    """Return the spaces that `tune.space` names, as one key=values override for each key.

    The shipped space is centred on the config `defaults`, and is left out without one.
    """
    shipped = _shipped_space(defaults) if defaults else {}
    spaces = [shipped if name == SHIPPED_SPACE else _read_space(name) for name in names]
    return [_override(key, values) for space in spaces for key, values in flatten(space).items()]


def _shipped_space(defaults: Mapping[str, Any]) -> dict[str, list[Any]]:
    file = importlib.resources.files("rlx.conf").joinpath("spaces.yaml")
    spaces, values = yaml.load(file.read_bytes(), get_yaml_loader()), flatten(defaults)
    ladders = (space for algos, space in spaces.items() if values["algo.name"] in algos.split(", "))
    space = {key: _around(values[key], ladder) for key, ladder in next(ladders, {}).items()}
    return {key: choices for key, choices in space.items() if choices}


def _around(value: Any, ladder: list[Any]) -> list[Any]:
    """Return a value with its neighbours on a ladder. conf/spaces.yaml has the rules."""
    if type(ladder[0]) not in (int, float):
        return ladder
    # SAC's `auto` starts at 1.
    match = re.fullmatch(
        r"(lin_|cos_|auto_)?(\d[\d.e-]*)", "auto_1" if value == "auto" else str(value)
    )
    if not match or not ladder[0] <= (number := float(match[2])) <= ladder[-1]:
        return []
    nearest = min(range(len(ladder)), key=lambda index: abs(ladder[index] - number))
    choices = [f"{match[1]}{step:g}" if match[1] else step for step in ladder]
    choices[nearest] = value
    first = max(min(nearest - _VALUES_PER_LADDER // 2, len(ladder) - _VALUES_PER_LADDER), 0)
    return choices[first : first + _VALUES_PER_LADDER]


def _read_space(name: str) -> dict[str, Any]:
    try:
        space = read_yaml(Path(name).expanduser())
    except OSError as error:
        raise InputError(
            f"Cannot read tune.space={name}: {error.strerror}. Check the path."
        ) from None
    if not isinstance(space, dict) or not space:
        raise InputError(
            f"tune.space={name} has no keys. Write a line for each, as `algo.gamma: [0.9, 0.99]`."
        )
    if "hydra" in space or "defaults" in space:
        raise InputError(
            f"tune.space={name} is a Hydra config. Put it in search/ under your --config-dir, and "
            f"write +search={Path(name).stem}."
        )
    return space


def _override(key: str, values: object) -> str:
    if values == []:
        raise InputError(f"{key} has an empty list of values in tune.space. Give it some.")
    if isinstance(values, list):
        text = ",".join(map(as_word, values))  # Not choice(...), which refuses null.
    else:
        text = values if isinstance(values, str) else as_word(values)
    return hydra_spelling(f"{key}={text}")


@dataclass(frozen=True)
class Choices:
    """A key that takes one of some values. Neighbours in the list count as similar."""

    values: list[Any]

    def at(self, quantile: float) -> Any:
        """Return the value at a share, from 0 up to 1, of the way through the key's range."""
        return self.values[int(quantile * len(self.values))]

    def position(self, value: Any) -> float:
        """Return a number that orders the values, or NaN for a value that is not among them."""
        return self.values.index(value) if value in self.values else math.nan

    def find(self, value: Any) -> Any:
        """Return a value of a config as a trial would have it, or None if the key excludes it."""
        return next((each for each in self.values if parse_value("key", str(each)) == value), None)


@dataclass(frozen=True)
class Interval:
    """A key that takes a number from `low` to `high`. Its methods are those of `Choices`."""

    low: float
    high: float
    is_log: bool = False
    step: float | None = None

    def at(self, quantile: float) -> float:
        low, high, step = self.low, self.high, self.step
        if step:  # The last value gets a share of the range too.
            high = low + step * (math.floor(round((high - low) / step, 9)) + 1)
        value = low * (high / low) ** quantile if self.is_log else low + (high - low) * quantile
        if step:
            value = low + step * math.floor((value - low) / step)
            return value if isinstance(value, int) else float(f"{value:.12g}")
        # Three digits are enough, unless the interval is narrow.
        scale = min(high - low, value) if self.is_log else high - low
        return min(max(round(value, 2 - math.floor(math.log10(scale or 1))), low), high)

    def position(self, value: Any) -> float:
        return value if type(value) in (int, float) else math.nan

    def find(self, value: Any) -> Any:
        return value if self.low <= self.position(value) <= self.high else None


def dimension(key: str, expression: str) -> Choices | Interval:
    """Return what a sweep expression allows. A `range` includes its end."""
    override = OverridesParser.create().parse_override(f"{key}={expression}")
    match override.value():
        case IntervalSweep(start=int() | float() as low, end=int() | float() as high, tags=tags):
            is_whole = isinstance(low, int) and isinstance(high, int)
            interval = Interval(low, high, "log" in tags, step=1 if is_whole else None)
        case RangeSweep(
            start=int() | float() as low, stop=int() | float() as high, step=step, shuffle=False
        ):
            interval = Interval(low, high, step=step)
        case _:
            return Choices(list(override.sweep_iterator(transformer=Transformer.encode)))
    if low > high or (interval.is_log and low <= 0):
        raise InputError(
            f"{key}={expression} is not a valid space. Give the lower end first; on a log scale it "
            "must be above 0."
        )
    return interval


class Space:
    """The keys that a search varies."""

    def __init__(self, expressions: Mapping[str, str]) -> None:
        """Raises InputError if a key's expression is invalid."""
        self._dimensions = {key: dimension(key, text) for key, text in expressions.items()}

    def spread(self, count: int, seed: int) -> list[Params]:
        """Return up to `count` different settings, of which any first few cover the space evenly.

        `count` is a power of two. A larger one gives the same settings, and more after them.
        """
        from scipy.stats import qmc  # It takes a second to import.

        if not (dimensions := self._dimensions):
            return []
        settings = (
            tuple(each.at(x) for each, x in zip(dimensions.values(), point, strict=True))
            for point in qmc.Sobol(len(dimensions), seed=seed).random(count).tolist()
        )
        return [dict(zip(dimensions, values, strict=True)) for values in dict.fromkeys(settings)]

    def find(self, config: Mapping[str, Any]) -> Params | None:
        """Return the values that a config has for the keys, or None if the space lacks them."""
        values = flatten(config)
        params = {
            key: each.find(values[key_of(key)]) if key_of(key) in values else None
            for key, each in self._dimensions.items()
        }
        return None if None in params.values() else params

    def positions(self, settings: Sequence[Params]) -> np.ndarray:
        """Return a row of numbers for each setting, as the scheduler takes them."""
        dimensions = self._dimensions.items()
        rows = [
            [each.position(one.get(key)) for key, each in dimensions] or [0] for one in settings
        ]
        return np.array(rows, float)
