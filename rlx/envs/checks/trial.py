"""Playing a spare copy of an environment at random, while watching what it returns."""

import contextlib
import inspect
import statistics
import time
import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from rlx.config.environments import SUCCESS_KEY
from rlx.envs.checks.contract import out_of_bounds, reset_fault, step_fault
from rlx.envs.fingerprint import add_to_checksum
from rlx.envs.global_rng import seeded_global_rng
from rlx.envs.spaces.actions import choice_counts
from rlx.envs.spaces.adaptation import Adapted
from rlx.envs.spaces.nesting import leaves, name_of, pick
from rlx.envs.spaces.observations import becomes_bytes
from rlx.envs.wrappers import layers
from rlx.errors import BrokenEnvironment, user_traceback
from rlx.system.user_code import code_objects, user_classes

# A float image that spans less of its declared range than this keeps under 3 grey levels.
_LEAST_IMAGE_RANGE = 0.01
_OBSERVATIONS_KEPT = 20
_WARY_STEPS = 2


@dataclass
class Trial:
    """What a trial has shown of an environment that keeps to the API."""

    steps: int = 0
    step_seconds: float = 0.0  # the median
    repeats: bool = True  # a seed gave the same first observation twice
    has_masks: bool = False
    reports_success: bool = False
    info_keys: set[str] = field(default_factory=set)
    recipe: dict[str, Any] | None = None  # that of its Adaptation
    layers: list[str] = field(default_factory=list)  # the class names of it and its wrappers
    warnings: list[str] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)  # of each observation and reward


def try_out(env: gym.Env[Any, Any], steps: int, seconds: float, is_wary: bool) -> Trial:
    """Take up to `steps` legal actions. Raises BrokenEnvironment for what could not train.

    If it `is_wary`, it takes only a few in an environment that may stand for the outside world.
    """
    adapted = env if isinstance(env, Adapted) else None
    declared = adapted.env if adapted else env
    trial = Trial(
        has_masks=env.has_wrapper_attr("action_masks"),
        reports_success=_names_success(env),
        recipe=adapted.adaptation.recipe if adapted else None,
        layers=[type(each).__name__ for each in layers(env)],
    )
    if steps:
        # Gymnasium's own checker says the same as rlx, without the remedy.
        with warnings.catch_warnings(action="ignore"), _explaining_errors(env.unwrapped):
            watch = _Watch(declared)
            _play(env, watch, trial, steps, seconds, is_wary)
        trial.warnings = _warnings(watch, trial)
        trial.reports_success |= SUCCESS_KEY in trial.info_keys
    return trial


def random_action(space: gym.Space[Any], mask: Any = None) -> Any:
    """A random action. `mask` is as sb3-contrib takes it: one flag for each choice of each part."""
    if mask is None or isinstance(space, gym.spaces.Box | gym.spaces.Dict | gym.spaces.Tuple):
        return space.sample()
    action = np.array(space.sample())
    sizes = choice_counts(space)
    if np.size(mask) != sizes.sum():
        raise BrokenEnvironment(
            f"action_masks() returned {np.size(mask)} flags, and {space} has {sizes.sum()} "
            "choices. Return one flag for each."
        )
    parts = np.split(np.ravel(mask), np.cumsum(sizes)[:-1])
    legal = [np.flatnonzero(each) if each.any() else np.arange(len(each)) for each in parts]
    chosen = [space.np_random.choice(each) for each in legal]
    return np.array(chosen, action.dtype).reshape(action.shape)[()]


def _play(
    env: gym.Env[Any, Any], watch: "_Watch", trial: Trial, steps: int, seconds: float, is_wary: bool
) -> None:
    def first_observation() -> int:
        with seeded_global_rng(0):
            return add_to_checksum(env.reset(seed=0)[0], 0)

    trial.checksums.append(first_observation())
    trial.repeats = first_observation() == trial.checksums[0]
    if is_wary and not trial.repeats:
        steps = min(steps, _WARY_STEPS)
    env.action_space.seed(0)
    times: list[float] = []
    while len(times) < steps and sum(times) < seconds:
        mask = env.get_wrapper_attr("action_masks")() if trial.has_masks else None
        *result, terminated, truncated, info = env.step(random_action(env.action_space, mask))
        trial.checksums.append(add_to_checksum(tuple(result), 0))
        times.append(watch.seconds)
        trial.info_keys.update(_dotted_keys(info))
        if terminated or truncated:
            env.reset()
    trial.steps, trial.step_seconds = len(times), statistics.median(times)


class _Watch:
    """Checks the results of one layer of an environment, before any layer above it gets them."""

    def __init__(self, env: Any) -> None:
        self.observations: deque[Any] = deque(maxlen=_OBSERVATIONS_KEPT)
        self.outside: dict[Any, str] = {}
        self.seconds = 0.0  # that the last call took, without the checks
        self.space = env.observation_space
        env.reset = self._checking(env.reset, reset_fault)
        env.step = self._checking(env.step, step_fault)

    def _checking(self, method: Any, find_fault: Any) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            start = time.perf_counter()
            result = method(*arguments, **keywords)
            self.seconds = time.perf_counter() - start
            if fault := find_fault(result, self.space):
                raise BrokenEnvironment(fault)
            self.outside |= out_of_bounds(result[0], self.space)
            self.observations.append(result[0])
            return result

        return call


@contextlib.contextmanager
def _explaining_errors(core: Any) -> Iterator[None]:
    """A wrapper that trips over the environment's results gives an error that says nothing."""
    faults: list[Any] = []
    reset, step = core.reset, core.step

    def noting(method: Any, find_fault: Any) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            faults[:] = []
            result = method(*arguments, **keywords)
            faults[:] = [lambda: find_fault(result, core.observation_space)]
            return result

        return call

    core.reset, core.step = noting(reset, reset_fault), noting(step, step_fault)
    try:
        yield
    except BrokenEnvironment:
        raise
    except Exception as error:
        fault = faults[0]() if faults else None
        if isinstance(error, TypeError) and "reset() got an unexpected keyword" in str(error):
            fault = (
                f"reset{inspect.signature(reset)} takes no seed or no options. Write "
                "reset(self, *, seed=None, options=None), and call super().reset(seed=seed) in it."
            )
        raise BrokenEnvironment(fault or f"It raised:\n{user_traceback(error)}") from None


def _warnings(watch: _Watch, trial: Trial) -> list[str]:
    found = [f"{text}. Widen the space, or clip the values." for text in watch.outside.values()]
    for path, leaf in leaves(watch.space) if trial.recipe and trial.recipe["images"] else []:
        if isinstance(leaf, gym.spaces.Box) and becomes_bytes(leaf):
            span = np.ptp([pick(each, path) for each in watch.observations])
            if 0 < span < _LEAST_IMAGE_RANGE * (leaf.high.max() - leaf.low.min()):
                found.append(
                    f"The image {name_of(path) or 'observation'} is declared as {leaf}, and its "
                    f"values span only {span:g}, which bytes would lose. Declare its true range."
                )
    return found


def _dotted_keys(info: Mapping[str, Any]) -> Iterator[str]:
    for key, value in info.items():
        yield str(key)
        if isinstance(value, Mapping):
            yield from (f"{key}.{inner}" for inner in value)


def _names_success(env: gym.Env[Any, Any]) -> bool:
    """Many set the key only at an episode's end, or only on success, which a trial may not see."""
    codes = [code for cls in user_classes(layers(env)) for code in code_objects(cls)]
    return any(f"'{SUCCESS_KEY}'" in repr(code.co_consts) for code in codes)
