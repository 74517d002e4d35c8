"""What `reset` and `step` must return. A fault is named with its remedy, and no fault is None."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlx.envs.spaces.nesting import Path, is_text, leaves, name_of, pick

OLD_GYM_REMEDY = (
    "Port it to Gymnasium: derive it from gymnasium.Env, use gymnasium.spaces and "
    "gymnasium.register, have reset(self, *, seed=None, options=None) return (observation, info), "
    "and have step return (observation, reward, terminated, truncated, info)."
)


def reset_fault(result: Any, space: Space[Any]) -> str | None:
    """What is wrong with the result of a reset."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        return (
            f"reset() returned {_brief(result)}, and Gymnasium's API is (observation, info). "
            "Return the observation and {}."
        )
    return _observation_fault(result[0], space, "reset()")


def step_fault(result: Any, space: Space[Any]) -> str | None:
    """What is wrong with the result of a step."""
    count = len(result) if isinstance(result, tuple | list) else None
    if count != 5:
        came = f"{count} values{', as the old gym did' * (count == 4)}" if count else _brief(result)
        return (
            f"step() returned {came}, and Gymnasium's API has five. "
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


def out_of_bounds(observation: Any, space: Space[Any]) -> Iterator[tuple[Path, str]]:
    """Each Box whose bounds a well-formed observation is outside. SB3 trains on it all the same."""
    for path, leaf in leaves(space):
        if isinstance(leaf, spaces.Box):
            value = np.asarray(pick(observation, path)).reshape(leaf.shape).astype(leaf.dtype)
            if (outside := value[(value < leaf.low) | (value > leaf.high)]).size:
                yield path, f"{_named(path)} has the value {outside[0]:g}, outside {_brief(leaf)}"


def _observation_fault(observation: Any, space: Space[Any], source: str) -> str | None:
    for path, leaf in leaves(space):
        try:
            value = pick(observation, path)
        except (LookupError, TypeError):
            came = list(observation) if isinstance(observation, Mapping) else observation
            return (
                f"{_named(path)} is declared, and {source} returned {_brief(came)} without it. "
                "Return every part that observation_space has."
            )
        if fault := _value_fault(value, leaf):
            return f"{_named(path)} is declared as {_brief(leaf)}, and {source} returned {fault}"
    return None


def _value_fault(value: Any, space: Space[Any]) -> str | None:
    if is_text(space) or space.shape is None or space.dtype is None:
        return None
    try:
        numbers = np.asarray(value, np.float64)
    except (TypeError, ValueError, RuntimeError):
        numbers = None
    if numbers is None or value is None or isinstance(value, str):
        return f"{_brief(value)}. Return a NumPy array of that shape."
    if not fits_shape(numbers.shape, space.shape):
        return f"the shape {numbers.shape}. Make the space and the observations agree."
    if not np.isfinite(numbers).all():
        return "NaN or infinite values. Return finite ones."
    if space.dtype.kind != "f":
        with np.errstate(invalid="ignore"):
            stored = numbers.astype(space.dtype)
        if (wrong := stored != numbers).any():
            return (
                f"{numbers[wrong][0]:g}, which {space.dtype} would store as {stored[wrong][0]}. "
                "Declare a Box of float32, or return whole numbers in the declared range."
            )
        if not isinstance(space, spaces.Box) and stored.reshape(space.shape)[()] not in space:
            return f"{_brief(value)}, which is not in it. Declare all of its values."
    return None


def fits_shape(came: tuple[int, ...], declared: tuple[int, ...]) -> bool:
    """Whether two shapes differ only by axes of length 1."""
    return [each for each in came if each != 1] == [each for each in declared if each != 1]


def _is_one_number(value: Any) -> bool:
    try:
        return (
            value is not None and not isinstance(value, str) and np.asarray(value, float).size == 1
        )
    except (TypeError, ValueError, RuntimeError):
        return False


def _named(path: Path) -> str:
    return f"Observation {name_of(path)}" if path else "The observation"


def _brief(value: Any) -> str:
    text = " ".join(repr(value).split())
    return text if len(text) <= 100 else f"{text[:70]} ... {text[-25:]}"
