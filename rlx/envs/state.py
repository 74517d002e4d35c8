"""What an environment and its wrappers carry from one episode to the next."""

import pickle
from typing import Any

import gymnasium as gym

from rlx.envs.wrappers import layers

# By class name, what lasts across a reset in Gymnasium's and SB3's own wrappers.
_ATTRIBUTES = {
    "NormalizeObservation": ("obs_rms",),
    "NormalizeReward": ("return_rms", "discounted_reward"),
    "MaxAndSkipObservation": ("_obs_buffer",),
    "MaxAndSkipEnv": ("_obs_buffer",),
    "RecordEpisodeStatistics": ("episode_count", "return_queue", "length_queue"),
}


def has_state_dict(layer: object) -> bool:
    """Whether a wrapper or an environment saves its own state."""
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def copy_state(env: gym.Env[Any, Any]) -> bytes | None:
    """The name and state of each layer that has any, pickled. None if there is no such layer."""
    states = []
    for layer in layers(env):
        if has_state_dict(layer):
            states.append((type(layer).__name__, layer.state_dict()))
        elif names := _attributes_of(layer):
            states.append((type(layer).__name__, {name: getattr(layer, name) for name in names}))
    return pickle.dumps(states) if states else None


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
        if has_state_dict(layer):
            layer.load_state_dict(own)
        else:
            vars(layer).update({key: own[key] for key in _attributes_of(layer) if key in own})
        if frozen and hasattr(type(layer), "update_running_mean"):
            layer.update_running_mean = False
    return lacking


def saved_layers(state: bytes | None) -> list[str]:
    """The class names of the layers that a saved state is of, outermost first."""
    return [name for name, _ in pickle.loads(state)] if state else []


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


def _attributes_of(layer: object) -> tuple[str, ...]:
    names = (_ATTRIBUTES.get(each.__name__, ()) for each in type(layer).__mro__)
    return tuple(name for each in names for name in each if name in vars(layer))
