"""Search spaces: for each key, its values in Hydra's sweep syntax."""

import importlib.resources
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from omegaconf._utils import get_yaml_loader

from rlx.config.composition import lenient
from rlx.config.overrides import as_word
from rlx.config.sweeps import SHIPPED_SPACE
from rlx.config.validation import flatten
from rlx.config.yaml_files import read_yaml
from rlx.errors import InputError

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution


def space_words(names: Sequence[str], algo: str) -> list[str]:
    """The overrides that the entries of `tune.space` stand for."""
    spaces = [_shipped(algo) if name == SHIPPED_SPACE else _read(name) for name in names]
    return [_word(key, values) for space in spaces for key, values in flatten(space).items()]


def sweepers_words(sweeper: Mapping[str, Any]) -> list[str]:
    """The overrides that `hydra.sweeper.params` stands for, or else its older form."""
    if sweeper.get("params") is not None:
        return [
            f"{key}={values if isinstance(values, str) else as_word(values)}"
            for key, values in sweeper["params"].items()
        ]
    older = sweeper.get("search_space") or {}
    return [f"{key}={_expression(key, values)}" for key, values in older.items()]


def distribution(key: str, expression: str) -> "BaseDistribution":
    """Optuna's form of a key's values. As in Hydra's plugin, a range includes its end."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    override = OverridesParser.create().parse_override(f"{key}={expression}")
    sweep: Any = override.value()
    try:
        if override.is_interval_sweep():
            is_whole = isinstance(sweep.start, int) and isinstance(sweep.end, int)
            kind: Any = IntDistribution if is_whole else FloatDistribution
            return kind(sweep.start, sweep.end, log="log" in sweep.tags)
        if override.is_range_sweep() and not sweep.shuffle:
            is_whole = all(isinstance(each, int) for each in (sweep.start, sweep.stop, sweep.step))
            kind = IntDistribution if is_whole else FloatDistribution
            return kind(sweep.start, sweep.stop, step=sweep.step)
        choices: list[Any] = list(override.sweep_iterator(transformer=Transformer.encode))
        return CategoricalDistribution(choices)
    except ValueError as error:
        raise InputError(
            f"{key}={expression} is no space: {error} Give the lower end first; on a log scale it "
            "must be above 0."
        ) from None


def rounded(value: Any, space: Any) -> Any:
    """A sampled number with the digits that matter: three, or more in a narrow interval."""
    if not isinstance(value, float) or not hasattr(space, "low") or space.low == space.high:
        return value
    if space.step:
        return float(f"{value:.12g}")
    scale = min(space.high - space.low, value if space.log else math.inf)
    return min(max(round(value, 2 - math.floor(math.log10(scale))), space.low), space.high)


def _shipped(algo: str) -> dict[str, Any]:
    file = importlib.resources.files("rlx.conf").joinpath("spaces.yaml")
    spaces = yaml.load(file.read_bytes(), get_yaml_loader())
    return next((space for names, space in spaces.items() if algo in names.split(", ")), {})


def _read(name: str) -> dict[str, Any]:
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


def _word(key: str, values: Any) -> str:
    if isinstance(values, list):
        if not values:
            raise InputError(f"{key} has an empty list of values in tune.space. Give it some.")
        text = _choice(values)
    else:
        text = values if isinstance(values, str) else as_word(values)
    return lenient(f"{key}={text}")


def _choice(values: list[Any]) -> str:
    return ",".join(map(as_word, values))  # Hydra's choice() refuses null


def _expression(key: str, older: Mapping[str, Any]) -> str:
    try:
        if older["type"] == "categorical":
            return _choice(older["choices"])
        number = {"int": int, "float": float}[older["type"]]
        low, high = number(older["low"]), number(older["high"])
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"hydra.sweeper.search_space.{key} needs type: categorical with choices, or type: int "
            "or float with low and high."
        ) from None
    if older.get("step") and not older.get("log"):
        return f"range({low},{high},{number(older['step'])})"
    interval = f"{older['type']}(interval({low},{high}))"
    return f"tag(log,{interval})" if older.get("log") else interval
