"""What an environment and its wrappers carry from one episode to the next."""

import copy
import pickle
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from rlx.envs.wrappers import layers

# By class name, what lasts across a reset in Gymnasium's and SB3's own wrappers.
_ATTRIBUTES = {
    "NormalizeObservation": ("obs_rms",),
    "NormalizeReward": ("return_rms", "discounted_reward"),
    "MaxAndSkipObservation": ("_obs_buffer",),
    "MaxAndSkipEnv": ("_obs_buffer",),
    "RecordEpisodeStatistics": ("episode_count", "return_queue", "length_queue"),
}
_CHANGED_NUMBERS = "rlx.changed_numbers"
_NO_HOLDERS = gym.Env, gym.Space, gym.envs.registration.EnvSpec, ModuleType, type
# The statistics of a large image fit in this. Anything larger is data.
_LARGEST_ARRAY_BYTES = 4 << 20

Numbers = dict[tuple[str, ...], Any]  # by the names of the attributes that lead to each


def has_state_dict(layer: object) -> bool:
    """Whether a wrapper or an environment saves its own state."""
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def copy_state(env: gym.Env[Any, Any], first_numbers: Mapping[int, Numbers] = {}) -> bytes | None:
    """The name and state of each layer that has any, pickled. None if there is no such layer.

    `first_numbers` has what `numbers_of` gave for some new wrappers, by their depth. If an array
    has changed in one since, it may be a running mean, so the wrapper's changed numbers are saved.
    """
    states = []
    for depth, layer in enumerate(layers(env)):
        if has_state_dict(layer):
            states.append((type(layer).__name__, layer.state_dict()))
        elif names := _attributes_of(layer):
            states.append((type(layer).__name__, {name: getattr(layer, name) for name in names}))
        elif depth in first_numbers:
            first, now = first_numbers[depth], numbers_of(layer)
            changed = {
                key: x for key, x in now.items() if not np.array_equal(x, first.get(key, []))
            }
            if any(isinstance(each, np.ndarray) for each in changed.values()):
                states.append((type(layer).__name__, {_CHANGED_NUMBERS: changed}))
    return pickle.dumps(states) if states else None


def numbers_of(wrapper: object) -> Numbers:
    """Copies of the numbers and arrays of a wrapper, and of plain objects that it holds."""
    found: Numbers = {}
    for name, value in vars(wrapper).items():
        is_holder = hasattr(value, "__dict__") and not isinstance(value, _NO_HOLDERS)
        parts = (
            {(name, key): x for key, x in vars(value).items()} if is_holder else {(name,): value}
        )
        for path, each in parts.items():
            is_array = isinstance(each, np.ndarray) and each.nbytes <= _LARGEST_ARRAY_BYTES
            if isinstance(each, int | float | np.number) or (is_array and each.dtype.kind in "fiu"):
                found[path] = copy.copy(each)
    return found


def load_state(
    env: gym.Env[Any, Any],
    state: bytes | None,
    *,
    only_wrappers: bool = False,
    frozen: bool = False,
) -> list[str]:
    """Put back what `copy_state` took, and name the normalising wrappers that it lacks.

    With `frozen`, the running statistics that were loaded stay as they are from here on.
    """
    saved, lacking = pickle.loads(state) if state else [], []
    for layer in layers(env)[:-1] if only_wrappers else layers(env):
        name = type(layer).__name__
        place = next((at for at, (each, _) in enumerate(saved) if each == name), None)
        if place is None:
            lacking += [name] * isinstance(layer, gym.wrappers.NormalizeObservation)
            continue
        own = saved.pop(place)[1]
        if _is_changed_numbers(own):
            for (*holder, key), value in own[_CHANGED_NUMBERS].items():
                owner = getattr(layer, holder[0], None) if holder else layer
                if owner is not None:
                    setattr(owner, key, value)
        elif has_state_dict(layer):
            layer.load_state_dict(own)
        else:
            vars(layer).update({key: own[key] for key in _attributes_of(layer) if key in own})
        if frozen and hasattr(type(layer), "update_running_mean"):
            layer.update_running_mean = False
    return lacking


def saved_layers(state: bytes | None) -> list[str]:
    """The class names of the layers whose saved state is known to last across a reset."""
    saved = pickle.loads(state) if state else []
    return [name for name, own in saved if not _is_changed_numbers(own)]


def with_changed_start(state: bytes, old_start: bytes | None, new_start: bytes | None) -> bytes:
    """A saved state, but for the entries that start at another value under new settings.

    Those take the new value, since loading them would undo the change of the settings.
    """
    saved = pickle.loads(state)
    before, after = (dict[str, Any](pickle.loads(x) if x else []) for x in (old_start, new_start))
    for place, (name, own) in enumerate(saved):
        # Running statistics were learnt, and no setting gives them a value.
        if name in before and name in after and name not in _ATTRIBUTES:
            saved[place] = name, _merged(own, before[name], after[name])
    return pickle.dumps(saved)


def _merged(saved: Any, before: Any, after: Any) -> Any:
    if not all(isinstance(each, dict) for each in (saved, before, after)):
        return saved if pickle.dumps(before) == pickle.dumps(after) else after
    shared = saved.keys() & before.keys() & after.keys()
    merged = {key: _merged(saved[key], before[key], after[key]) for key in shared}
    return saved | merged | {key: after[key] for key in after.keys() - before.keys()}


def _is_changed_numbers(state: Any) -> bool:
    return isinstance(state, dict) and _CHANGED_NUMBERS in state


def _attributes_of(layer: object) -> tuple[str, ...]:
    names = (_ATTRIBUTES.get(each.__name__, ()) for each in type(layer).__mro__)
    return tuple(name for each in names for name in each if name in vars(layer))
