"""A trial: playing an environment at random, to check that it keeps to Gymnasium's API."""

import contextlib
import inspect
import statistics
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import psutil
from gymnasium import Space, spaces

from rlx.config.environments import SUCCESS_KEY
from rlx.envs.adaptation import (
    Adapted,
    LeafPath,
    becomes_bytes,
    choice_counts,
    is_text,
    leaves,
    path_name,
    value_at,
)
from rlx.envs.seeding import seeded_global_rng
from rlx.envs.state import add_to_checksum
from rlx.envs.vector.base import shapes_match
from rlx.envs.wrappers import GymEnv, layers
from rlx.errors import BrokenEnvironment, user_traceback
from rlx.system.user_code import mentions, user_classes

OLD_GYM_REMEDY = (
    "Port it to Gymnasium: derive it from gymnasium.Env, use gymnasium.spaces and "
    "gymnasium.register, have reset(self, *, seed=None, options=None) return (observation, info), "
    "and have step return (observation, reward, terminated, truncated, info)."
)
# A float image that uses less of its declared range than this would keep under 3 grey levels.
_MIN_IMAGE_RANGE = 0.01
_OBSERVATIONS_KEPT = 20
_CAUTIOUS_STEPS = 2

# Returns what is wrong with the result of a reset or a step, with a remedy, or None if nothing is.
FindFault = Callable[[Any, Space[Any]], str | None]
Built = TypeVar("Built")


class BuildCost(NamedTuple):
    """What it took to build one copy."""

    seconds: float = 0.0
    bytes: float = 0.0
    has_imported: bool = False  # a package was imported meanwhile, which counts in both


def build_measured(make: Callable[[], Built]) -> tuple[Built, BuildCost]:
    """Build an environment, and measure that."""

    def sample() -> tuple[float, float, int]:
        packages = sum("." not in name for name in list(sys.modules))
        return time.perf_counter(), psutil.Process().memory_info().rss, packages

    before, env = sample(), make()
    seconds, size, packages = (now - then for now, then in zip(sample(), before, strict=True))
    return env, BuildCost(seconds, size, packages > 0)


class BatchFacts(NamedTuple):
    """What a trial has shown about a simulator that is batched already."""

    fixed_size: int | None  # its number of copies, if rlx cannot choose that
    has_reset_steps: bool
    episode_length: int | None = None  # of a random episode, if one ended
    state_is_whole: bool = False  # its `state_dict` brings back the episodes under way


@dataclass
class Trial:
    """What a trial has shown about an environment that keeps to the API."""

    steps: int = 0
    step_seconds: float = 0.0  # the median
    build_cost: BuildCost = field(default_factory=BuildCost)
    repeats: bool = True  # one seed gave the same first observation twice
    has_masks: bool = False
    reports_success: bool = False
    info_keys: set[str] = field(default_factory=set)
    recipe: dict[str, Any] | None = None  # `Adaptation.recipe`, if the spaces are adapted
    layers: list[str] = field(default_factory=list)  # the class names of it and its wrappers
    warnings: list[str] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)  # of each observation and reward
    batch: BatchFacts | None = None  # only for a batched simulator


def try_out(env: GymEnv, steps: int, seconds: float, cautious: bool) -> Trial:
    """Take up to `steps` legal random actions. Raise BrokenEnvironment if `env` could not train.

    An environment that does not repeat from a seed may be connected to the outside world. If
    `cautious`, it gets only two steps. The trial patches `env`, so close it afterwards.
    """
    trial = Trial(
        has_masks=env.has_wrapper_attr("action_masks"),
        reports_success=mentions_success(layers(env)),
        recipe=env.adaptation.recipe if isinstance(env, Adapted) else None,
        layers=[type(layer).__name__ for layer in layers(env)],
    )
    if steps:
        # Gymnasium's own checker would warn of the same faults, without their remedies.
        with warnings.catch_warnings(action="ignore"), _explaining_errors(env.unwrapped):
            checker = _ResultChecker(env.env if isinstance(env, Adapted) else env)
            _play(env, checker, trial, steps, seconds, cautious)
        trial.warnings = checker.bounds_warnings()
        if trial.recipe and trial.recipe["images"]:
            trial.warnings += checker.image_warnings()
        trial.reports_success |= SUCCESS_KEY in trial.info_keys
    return trial


def random_action(space: Space[Any], mask: Any = None) -> Any:
    """Return a random legal action. `mask` has a flag for each choice, as in sb3-contrib."""
    if mask is None or isinstance(space, spaces.Box | spaces.Dict | spaces.Tuple):
        return space.sample()
    template, sizes = np.array(space.sample()), choice_counts(space)
    if np.size(mask) != sizes.sum():
        raise BrokenEnvironment(
            f"action_masks() returned {np.size(mask)} flags, and {space} has {sizes.sum()} "
            "choices. Return one flag for each."
        )
    choices = [
        space.np_random.choice(np.flatnonzero(flags) if flags.any() else np.arange(len(flags)))
        for flags in np.split(np.ravel(mask), np.cumsum(sizes)[:-1])
    ]
    return np.array(choices, template.dtype).reshape(template.shape)[()]


def _play(
    env: GymEnv, checker: "_ResultChecker", trial: Trial, steps: int, seconds: float, cautious: bool
) -> None:
    def first_checksum() -> int:
        with seeded_global_rng(0):
            return add_to_checksum(env.reset(seed=0)[0], 0)

    trial.checksums.append(first_checksum())
    trial.repeats = first_checksum() == trial.checksums[0]
    if cautious and not trial.repeats:
        steps = min(steps, _CAUTIOUS_STEPS)
    env.action_space.seed(0)
    times: list[float] = []
    while len(times) < steps and sum(times) < seconds:
        mask = env.get_wrapper_attr("action_masks")() if trial.has_masks else None
        action = random_action(env.action_space, mask)
        observation, reward, terminated, truncated, info = env.step(action)
        times.append(checker.last_seconds)
        trial.checksums.append(add_to_checksum((observation, reward), 0))
        trial.info_keys.update(_dotted_keys(info))
        if terminated or truncated:
            env.reset()
    trial.steps, trial.step_seconds = len(times), statistics.median(times)


class _ResultChecker:
    """Patches one layer's `reset` and `step`, to check results before the layer above does."""

    def __init__(self, layer: Any) -> None:
        self.last_seconds = 0.0  # the duration of the last call, without the checks
        self._space = layer.observation_space
        self._boxes = [
            (path, leaf) for path, leaf in leaves(self._space) if isinstance(leaf, spaces.Box)
        ]
        self._observations: deque[Any] = deque(maxlen=_OBSERVATIONS_KEPT)
        self._out_of_bounds: dict[LeafPath, str] = {}
        layer.reset = self._checked(layer.reset, _reset_fault)
        layer.step = self._checked(layer.step, _step_fault)

    def bounds_warnings(self) -> list[str]:
        """Return a warning for each Box whose bounds were exceeded. SB3 trains all the same."""
        return list(self._out_of_bounds.values())

    def image_warnings(self) -> list[str]:
        """Return a warning for each float image whose values would be lost in rounding to bytes."""
        found = []
        for path, box in self._boxes:
            if becomes_bytes(box):
                span = np.ptp([value_at(observation, path) for observation in self._observations])
                if 0 < span < _MIN_IMAGE_RANGE * (box.high.max() - box.low.min()):
                    found.append(
                        f"The image {path_name(path) or 'observation'} is declared as {box}, and "
                        f"its values span only {span:g}, which bytes would lose. Declare its true "
                        "range."
                    )
        return found

    def _checked(self, method: Callable[..., Any], find_fault: FindFault) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = method(*args, **kwargs)
            self.last_seconds = time.perf_counter() - start
            if fault := find_fault(result, self._space):
                raise BrokenEnvironment(fault)
            self._record(result[0])
            return result

        return call

    def _record(self, observation: Any) -> None:
        self._observations.append(observation)
        for path, box in self._boxes:
            value = np.asarray(value_at(observation, path)).reshape(box.shape).astype(box.dtype)
            outside = value[(value < box.low) | (value > box.high)]
            if outside.size:
                self._out_of_bounds[path] = (
                    f"{_subject(path)} has the value {outside[0]:g}, outside {_brief(box)}. "
                    "Widen the space, or clip the values."
                )


@contextlib.contextmanager
def _explaining_errors(unwrapped: Any) -> Iterator[None]:
    """Turn any error in the block into BrokenEnvironment, with its true cause if that is known.

    A wrapper that gets a malformed result raises an error that does not name the mistake. So this
    keeps the last result of the unwrapped environment, and looks for a fault in that.
    """
    last: tuple[FindFault, Any] | None = None

    def recorded(method: Callable[..., Any], find_fault: FindFault) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal last
            last = None
            result = method(*args, **kwargs)
            last = find_fault, result
            return result

        return call

    reset = unwrapped.reset
    unwrapped.reset = recorded(reset, _reset_fault)
    unwrapped.step = recorded(unwrapped.step, _step_fault)
    try:
        yield
    except BrokenEnvironment:
        raise
    except Exception as error:
        fault = None
        if isinstance(error, TypeError) and "reset() got an unexpected keyword" in str(error):
            fault = (
                f"reset{inspect.signature(reset)} takes no seed or no options. Write "
                "reset(self, *, seed=None, options=None), and call super().reset(seed=seed) in it."
            )
        elif last:
            find_fault, result = last
            fault = find_fault(result, unwrapped.observation_space)
        raise BrokenEnvironment(fault or f"It raised:\n{user_traceback(error)}") from None


def _dotted_keys(info: Mapping[str, Any]) -> Iterator[str]:
    for key, value in info.items():
        yield str(key)
        if isinstance(value, Mapping):
            yield from (f"{key}.{inner}" for inner in value)


def mentions_success(objects: list[Any]) -> bool:
    """Return whether the user's classes of some objects contain the string "is_success".

    Many environments set the key only on success, which a short random trial never sees.
    """
    return mentions(user_classes(objects), SUCCESS_KEY)


# What `reset` and `step` must return.


def _reset_fault(result: Any, space: Space[Any]) -> str | None:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        return (
            f"reset() returned {_brief(result)}, and Gymnasium's API is (observation, info). "
            "Return the observation and {}."
        )
    return _observation_fault(result[0], space, "reset()")


def _step_fault(result: Any, space: Space[Any]) -> str | None:
    count = len(result) if isinstance(result, tuple | list) else None
    if count != 5:
        returned = f"{count} values" if count else _brief(result)
        like_gym = ", as the old gym did" if count == 4 else ""
        return (
            f"step() returned {returned}{like_gym}, and Gymnasium's API has five. "
            "Return (observation, reward, terminated, truncated, info)."
        )
    observation, reward, terminated, truncated, info = result
    if not _is_one_number(reward):
        return f"step() returned the reward {_brief(reward)}. Return one number."
    if not np.isfinite(np.asarray(reward, float)).all():
        return f"step() returned a NaN or infinite reward ({reward}). Return a finite one."
    for name, flag in ("terminated", terminated), ("truncated", truncated):
        if flag is not None and not _is_one_number(flag):
            return f"step() returned {name}={_brief(flag)}. Return True or False."
    if not isinstance(info, Mapping):
        return f"step() returned info={_brief(info)}. Return a dict, even an empty one."
    return _observation_fault(observation, space, "step()")


def _observation_fault(observation: Any, space: Space[Any], source: str) -> str | None:
    for path, leaf in leaves(space):
        try:
            value = value_at(observation, path)
        except (LookupError, TypeError):
            returned = list(observation) if isinstance(observation, Mapping) else observation
            return (
                f"{_subject(path)} is declared, and {source} returned {_brief(returned)} without "
                "it. Return every part that observation_space has."
            )
        if fault := _value_fault(value, leaf):
            return f"{_subject(path)} is declared as {_brief(leaf)}, and {source} returned {fault}"
    return None


def _value_fault(value: Any, leaf: Space[Any]) -> str | None:
    """Return what is wrong with one leaf's value, as the words after "step() returned"."""
    if is_text(leaf) or leaf.shape is None or leaf.dtype is None:
        return None
    numbers = _as_numbers(value)
    if numbers is None:
        return f"{_brief(value)}. Return a NumPy array of that shape."
    if not shapes_match(numbers.shape, leaf.shape):
        return f"the shape {numbers.shape}. Make the space and the observations agree."
    if not np.isfinite(numbers).all():
        return "NaN or infinite values. Return finite ones."
    if leaf.dtype.kind != "f":
        with np.errstate(invalid="ignore"):
            stored = numbers.astype(leaf.dtype)
        if (wrong := stored != numbers).any():
            return (
                f"{numbers[wrong][0]:g}, which {leaf.dtype} would store as {stored[wrong][0]}. "
                "Declare a Box of float32, or return whole numbers in the declared range."
            )
        if not isinstance(leaf, spaces.Box) and stored.reshape(leaf.shape)[()] not in leaf:
            return f"{_brief(value)}, which is not in it. Declare all of its values."
    return None


def _as_numbers(value: Any) -> np.ndarray | None:
    """Return a value as an array of floats, or None if it does not consist of numbers."""
    try:
        return None if value is None or isinstance(value, str) else np.asarray(value, np.float64)
    except (TypeError, ValueError, RuntimeError):
        return None


def _is_one_number(value: Any) -> bool:
    numbers = _as_numbers(value)
    return numbers is not None and numbers.size == 1


def _subject(path: LeafPath) -> str:
    return f"Observation {path_name(path)}" if path else "The observation"


def _brief(value: object) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 100 else f"{text[:70]} ... {text[-25:]}"
