"""What an environment and its wrappers carry from one episode to the next."""

import pickle
from typing import Any

import gymnasium as gym
import numpy as np

from rlx.envs.spaces.adaptation import Adapted
from rlx.envs.wrappers import layers

# By class name, what lasts across a reset in Gymnasium's and SB3's own wrappers.
_ATTRIBUTES = {
    "NormalizeObservation": ("obs_rms",),
    "NormalizeReward": ("return_rms", "discounted_reward"),
    "MaxAndSkipObservation": ("_obs_buffer",),
    "MaxAndSkipEnv": ("_obs_buffer",),
    "RecordEpisodeStatistics": ("episode_count", "return_queue", "length_queue"),
}
_LEAVE_OBSERVATIONS = (
    gym.RewardWrapper,
    gym.ActionWrapper,
    gym.wrappers.NormalizeReward,
    gym.wrappers.RecordEpisodeStatistics,
    gym.wrappers.TimeLimit,
    Adapted,  # a policy adapts observations itself
)


def has_state_dict(layer: object) -> bool:
    """Whether a wrapper or an environment saves its own state."""
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def copy_state(env: gym.Env[Any, Any]) -> bytes | None:
    """The name and state of each layer that has any, pickled. None if there is no such layer."""
    states, is_outermost = [], True
    for layer in layers(env):
        if has_state_dict(layer):
            states.append((type(layer).__name__, layer.state_dict()))
        elif names := _attributes_of(layer):
            state = {name: getattr(layer, name) for name in names}
            if "obs_rms" in state:
                state |= {"epsilon": layer.epsilon, "is_outermost": is_outermost}
            states.append((type(layer).__name__, state))
        is_outermost &= isinstance(layer, _LEAVE_OBSERVATIONS)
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


def observation_statistics(state: bytes | None) -> tuple[np.ndarray, np.ndarray] | None:
    """The mean and the spread that NormalizeObservation had in a saved state, if it was there.

    Raises LookupError if another wrapper changed the observations after it.
    """
    for _, own in pickle.loads(state) if state else []:
        if isinstance(own, dict) and "is_outermost" in own:
            if not own["is_outermost"]:
                raise LookupError
            return own["obs_rms"].mean, np.sqrt(own["obs_rms"].var + own["epsilon"])
    return None


def _attributes_of(layer: object) -> tuple[str, ...]:
    names = (_ATTRIBUTES.get(each.__name__, ()) for each in type(layer).__mro__)
    return tuple(name for each in names for name in each if name in vars(layer))
