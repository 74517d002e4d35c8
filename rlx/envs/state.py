"""What a Gymnasium environment and its wrappers carry from one episode to the next.

State that rlx knows how to read is saved and loaded. The rest gets checksums, so that a resume can
at least say what it lost. A "layer" is a wrapper or the environment itself.
"""

import contextlib
import copy
import dis
import functools
import itertools
import pickle
import struct
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from numbers import Number
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np

from rlx.envs.wrappers import GymEnv, layers
from rlx.system.user_code import code_objects, user_classes

# The types of attributes that are data, unlike a simulator's handle or a method.
PLAIN_VALUE = Number | str | np.generic | np.ndarray | tuple | list | dict

# The attributes that last across a reset in Gymnasium's and SB3's own wrappers, by class name.
_KNOWN_STATE = {
    "NormalizeObservation": ("obs_rms",),
    "NormalizeReward": ("return_rms", "discounted_reward"),
    "MaxAndSkipObservation": ("_obs_buffer",),
    "MaxAndSkipEnv": ("_obs_buffer",),
    "RecordEpisodeStatistics": ("episode_count", "return_queue", "length_queue"),
}
# The key of a saved state that holds the changed `numeric_attributes` of a user's wrapper.
_CHANGED_NUMBERS = "rlx.changed_numbers"
_NOT_SEARCHED = gym.Env, gym.Space, gym.envs.registration.EnvSpec, ModuleType, type
# The running statistics of a large image fit in this. A larger array is taken for a data set.
_MAX_SAVED_BYTES = 4 << 20
# A checksum looks this far into an attribute, so that taking one stays fast.
_MAX_CHECKSUM_BYTES, _MAX_CHECKSUM_ITEMS, _MAX_CHECKSUM_DEPTH = 1 << 16, 32, 2
_FLOAT = struct.Struct("d")

Numbers = dict[tuple[str, ...], Any]  # numbers and arrays, by the attributes that lead to each


def save_state(env: GymEnv, initial_numbers: Mapping[int, Numbers] = {}) -> bytes | None:
    """Return a pickled list of each stateful layer's class name and state, or None for no state.

    `initial_numbers` holds, by depth, the `numeric_attributes` of the user's wrappers when they
    were new. An array that has changed since may be a running mean, so it is saved, along with the
    other changed numbers of that wrapper.
    """
    states = []
    for depth, layer in enumerate(layers(env)):
        name = type(layer).__name__
        if has_state_dict(layer):
            states.append((name, layer.state_dict()))
        elif keys := _known_state_of(layer):
            states.append((name, {key: getattr(layer, key) for key in keys}))
        elif depth in initial_numbers:
            changed = {
                path: value
                for path, value in numeric_attributes(layer).items()
                if not np.array_equal(value, initial_numbers[depth].get(path, []))
            }
            if any(isinstance(value, np.ndarray) for value in changed.values()):
                states.append((name, {_CHANGED_NUMBERS: changed}))
    return pickle.dumps(states) if states else None


def load_state(
    env: GymEnv, state: bytes | None, *, only_wrappers: bool = False, frozen: bool = False
) -> list[str]:
    """Load what `save_state` returned. Return the normalising wrappers that got no statistics.

    With `frozen`, the running statistics that were loaded are no longer updated.
    """
    saved, without_statistics = pickle.loads(state) if state else [], []
    for layer in layers(env)[:-1] if only_wrappers else layers(env):
        name, names = type(layer).__name__, [name for name, _ in saved]
        if name in names:
            _load_layer(layer, saved.pop(names.index(name))[1])
            if frozen and hasattr(type(layer), "update_running_mean"):
                layer.update_running_mean = False
        elif isinstance(layer, gym.wrappers.NormalizeObservation):
            without_statistics.append(name)
    return without_statistics


def numeric_attributes(wrapper: object) -> Numbers:
    """Return copies of the numbers and arrays in a wrapper, and in the objects that it holds."""
    values: Numbers = {}
    for name, value in vars(wrapper).items():
        if hasattr(value, "__dict__") and not isinstance(value, _NOT_SEARCHED):
            values |= {(name, key): inner for key, inner in vars(value).items()}
        else:
            values[name,] = value
    return {path: copy.copy(value) for path, value in values.items() if _is_numeric(value)}


def saved_layers(state: bytes | None) -> list[str]:
    """Return the class names of the layers whose saved state is known to last across a reset."""
    saved = pickle.loads(state) if state else []
    return [name for name, layer_state in saved if not _is_changed_numbers(layer_state)]


def with_changed_start(state: bytes, old_start: bytes | None, new_start: bytes | None) -> bytes:
    """Return a saved state that does not undo a fork's new settings.

    `old_start` and `new_start` are the states of a new environment under the old and the new
    settings. Every entry in which they differ takes its value from `new_start`.
    """
    saved = pickle.loads(state)
    old, new = (dict(pickle.loads(start) if start else []) for start in (old_start, new_start))
    for position, (name, layer_state) in enumerate(saved):
        # Running statistics were learnt, so no setting decides them.
        if name in old and name in new and name not in _KNOWN_STATE:
            saved[position] = name, _merge(layer_state, old[name], new[name])
    return pickle.dumps(saved)


def _merge(saved: Any, old: Any, new: Any) -> Any:
    if not all(isinstance(state, dict) for state in (saved, old, new)):
        return saved if pickle.dumps(old) == pickle.dumps(new) else new
    shared = saved.keys() & old.keys() & new.keys()
    merged = {key: _merge(saved[key], old[key], new[key]) for key in shared}
    return saved | merged | {key: new[key] for key in new.keys() - old.keys()}


def _load_layer(layer: Any, state: Any) -> None:
    if _is_changed_numbers(state):
        for (*holder, key), value in state[_CHANGED_NUMBERS].items():
            owner = getattr(layer, holder[0], None) if holder else layer
            if owner is not None:
                setattr(owner, key, value)
    elif has_state_dict(layer):
        layer.load_state_dict(state)
    else:
        vars(layer).update({key: state[key] for key in _known_state_of(layer) if key in state})


def has_state_dict(layer: object) -> bool:
    """Return whether a layer can save and load its own state."""
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def _known_state_of(layer: object) -> list[str]:
    keys = [key for cls in type(layer).__mro__ for key in _KNOWN_STATE.get(cls.__name__, ())]
    return [key for key in keys if key in vars(layer)]


def _is_changed_numbers(state: object) -> bool:
    return isinstance(state, dict) and _CHANGED_NUMBERS in state


def _is_numeric(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "fiu" and value.nbytes <= _MAX_SAVED_BYTES
    return isinstance(value, int | float | np.number)


# Noticing changes in what is not saved.


def add_to_checksum(value: Any, checksum: int) -> int:
    """Extend a CRC-32 by an observation or a reward."""
    if type(value) is np.ndarray:
        return zlib.crc32(value.tobytes(), checksum)
    if isinstance(value, float):
        return zlib.crc32(_FLOAT.pack(value), checksum)
    if isinstance(value, dict | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            checksum = add_to_checksum(part, checksum)
        return checksum
    return zlib.crc32(np.asarray(value).tobytes(), checksum)


def attribute_checksums(env: GymEnv) -> dict[str, int]:
    """Return, by "Class.name", a checksum of each unsaved attribute that the user's code reads."""
    read = {name for cls in user_classes(layers(env)) for name in _attributes_read_by(cls)}
    return {
        f"{type(layer).__name__}.{name}": zlib.crc32(_summary(value, 0).encode())
        for layer in layers(env)
        if user_classes([layer]) and not has_state_dict(layer)
        for name, value in list(vars(layer).items())
        if name in read
    }


def pickled_attributes(env: GymEnv) -> list[bytes]:
    """Return the attributes of all layers, pickled, except for a simulator's own objects."""
    pickled = []
    for layer in layers(env):
        for value in vars(layer).values():
            is_data = isinstance(value, PLAIN_VALUE | deque | set | np.random.Generator)
            if not isinstance(value, gym.Env) and (is_data or user_classes([value])):
                with contextlib.suppress(Exception):
                    pickled.append(pickle.dumps(value))
    return pickled


@functools.cache
def _attributes_read_by(cls: type) -> set[str]:
    """Return the attributes that a class's methods read, except in `a.b += 1` or `a.b.append(c)`.

    A counter or a log that is never read cannot change an episode, so losing it is no cause for a
    warning. This reads bytecode, because a class from a notebook has no source in a worker.
    """
    names = set()
    for code in code_objects(cls):
        ops = list(dis.get_instructions(code))
        for before, op, after in zip(ops, ops[1:], ops[2:], strict=False):
            if op.opname == "LOAD_ATTR" and before.opname != "COPY" and after.argval != "append":
                names.add(op.argval)
    return names


def _summary(value: object, depth: int) -> str:
    """Return a text that changes when a plain value does. Other objects give an empty one."""
    if isinstance(value, int | float | str | np.generic | None):
        return ascii(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return str(add_to_checksum(value, 0) if value.nbytes <= _MAX_CHECKSUM_BYTES else value.size)
    if not isinstance(value, list | tuple | deque | dict | set):
        return ""
    items: Iterable[object] = value.values() if isinstance(value, dict) else value
    looks_inside = depth < _MAX_CHECKSUM_DEPTH and not isinstance(value, set)
    first = itertools.islice(items, _MAX_CHECKSUM_ITEMS if looks_inside else 0)
    return f"{len(value)}:{','.join(_summary(item, depth + 1) for item in first)}"
