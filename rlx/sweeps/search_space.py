"""A search's space, and sampling the next trial from it with Optuna.

A space maps each searched key to its values in Hydra's sweep syntax, such as `interval(0.9,1)`.
Optuna is optional and slow to import, so the functions that need it import it themselves.
"""

import importlib.resources
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import IntervalSweep, RangeSweep, Transformer
from omegaconf._utils import get_yaml_loader

from rlx.config.settings import flatten
from rlx.config.sources import read_yaml
from rlx.config.sweeps import SHIPPED_SPACE
from rlx.config.words import as_word, hydra_spelling
from rlx.errors import InputError
from rlx.runs.sweep import SearchRecord, Trial, TrialState

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution


def space_overrides(names: Sequence[str], algo: str) -> list[str]:
    """Return the spaces that `tune.space` names, as one key=values override for each key."""
    spaces = [
        _shipped_space(algo) if name == SHIPPED_SPACE else _read_space(name) for name in names
    ]
    return [_override(key, values) for space in spaces for key, values in flatten(space).items()]


def _shipped_space(algo: str) -> dict[str, Any]:
    file = importlib.resources.files("rlx.conf").joinpath("spaces.yaml")
    spaces = yaml.load(file.read_bytes(), get_yaml_loader())
    return next((space for algos, space in spaces.items() if algo in algos.split(", ")), {})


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


def distribution(key: str, expression: str) -> "BaseDistribution":
    """Return the Optuna distribution of a sweep expression. A `range` includes its end."""
    from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

    def numeric(*numbers: float | None) -> Any:
        is_whole = all(isinstance(number, int) for number in numbers)
        return IntDistribution if is_whole else FloatDistribution

    override = OverridesParser.create().parse_override(f"{key}={expression}")
    result: BaseDistribution
    try:
        match override.value():
            case IntervalSweep(start=start, end=end, tags=tags):
                result = numeric(start, end)(start, end, log="log" in tags)
            case RangeSweep(start=start, stop=stop, step=step, shuffle=False):
                result = numeric(start, stop, step)(start, stop, step=step)
            case _:
                choices: list[Any] = list(override.sweep_iterator(transformer=Transformer.encode))
                result = CategoricalDistribution(choices)
    except ValueError as error:
        raise InputError(
            f"{key}={expression} is not a valid space: {error} Give the lower end first; on a log "
            "scale it must be above 0."
        ) from None
    return result


def sample_trial(search: SearchRecord) -> Trial:
    """Return the settings to try next, from Optuna's TPE sampler.

    The study is rebuilt from the search's record on every call. Optuna learns only from trials
    that have ended and cannot reopen one, whereas a paused trial may be promoted later. So a
    paused trial is reported as pruned at its present rung, and no database has to be kept in step.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space = {key: distribution(key, values) for key, values in search.space.items()}
    seed = (search.config["seed"] * 100_003 + len(search.trials)) % 2**32
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    for trial in search.trials:
        study.enqueue_trial(trial.params)
        replayed = study.ask(space)
        # A failed trial reports no score. It then ranks last, and the sampler learns to avoid it.
        values = [] if trial.failure else [search.sign * score.value for score in trial.scores]
        for rung, value in enumerate(values):
            replayed.report(value, rung)
        if search.state_of(trial) is TrialState.FINISHED:
            study.tell(replayed, values[-1])
        elif trial.scores or trial.failure:
            study.tell(replayed, state=optuna.trial.TrialState.PRUNED)
    params = study.ask(space).params
    return Trial(params={key: rounded(params[key], space[key]) for key in space})


def rounded(value: Any, drawn_from: "BaseDistribution") -> Any:
    """Round a sampled float to three digits, or to more if its interval is narrow."""
    from optuna.distributions import FloatDistribution

    if not isinstance(drawn_from, FloatDistribution) or drawn_from.low == drawn_from.high:
        return value
    if drawn_from.step:
        return float(f"{value:.12g}")
    low, high = drawn_from.low, drawn_from.high
    scale = min(high - low, value) if drawn_from.log else high - low
    return min(max(round(value, 2 - math.floor(math.log10(scale))), low), high)
