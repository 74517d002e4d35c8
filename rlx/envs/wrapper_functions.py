"""Which of a run's wrappers a policy can apply by itself.

It can apply a wrapper that is a function of the one observation or action. One that has a memory,
draws at random or reads the simulator stays outside, and whoever uses the policy has to apply it.
"""

import collections
import contextlib
import copy
import enum
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array, iterate

from rlx.config.environments import EnvConfig, GymConfig
from rlx.envs.adaptation import is_text, leaves, value_at
from rlx.envs.families.gym import add_wrappers, make_raw_env
from rlx.envs.seeding import seeded_global_rng
from rlx.envs.state import load_state, saved_layers
from rlx.envs.wrappers import ActionRepeat, RawScore, layers
from rlx.errors import InputError

_SAMPLES = 50
_SIDES = "observation", "action"


class Effect(enum.Enum):
    """What a wrapper does to observations, or to actions."""

    NONE = enum.auto()
    FUNCTION = enum.auto()
    OTHER = enum.auto()


class Conversion(NamedTuple):
    """A wrapper's function, from values in the `source` space to values in the `target` space."""

    wrapper: Any
    function: Callable[[Any], Any]
    source: gym.Space[Any]
    target: gym.Space[Any]

    def __call__(self, value: Any) -> Any:
        """Convert one value, or a batch of them."""
        count = _batch_size(value, self.source)
        if count is None:
            return self.function(value)
        rows = [self.function(each) for each in iterate(batch_space(self.source, count), value)]
        batch: Any = create_empty_array(self.target, count)
        return concatenate(self.target, rows, batch)


@dataclass
class WrapperSplit:
    """A run's wrappers, split into those inside its policy and those left to the policy's user."""

    # In the order in which they are applied.
    observations: list[Conversion] = field(default_factory=list)
    actions: list[Conversion] = field(default_factory=list)
    # All that is left to the user, in words.
    outside: list[str] = field(default_factory=list)
    # The wrappers outside that could be forgotten without any shape being wrong.
    easily_missed: list[str] = field(default_factory=list)
    # The side and the depth, counted from the outermost, of each wrapper inside.
    places: list[tuple[str, int]] = field(default_factory=list)
    config: EnvConfig | None = None
    env_state: bytes | None = None

    def wrap(self, raw: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
        """A raw environment under the wrappers that stay outside, as training left them."""
        if not isinstance(self.config, GymConfig):
            raise InputError(f"Only a Gymnasium environment can be wrapped. Apply: {self.outside}")
        env = add_wrappers(raw, self.config)
        load_state(env, self.env_state, only_wrappers=True, frozen=True)
        for side, depth in self.places:
            wrapper = layers(env)[depth]
            setattr(wrapper, side, lambda value: value)
            setattr(wrapper, f"{side}_space", None)  # which makes it that of the layer beneath
        return env


def split_wrappers(
    config: EnvConfig,
    env_state: bytes | None,
    can_apply: Callable[[Conversion], bool] = lambda conversion: True,
) -> WrapperSplit:
    """Take in wrappers from the network outwards, until one is no function that it `can_apply`."""
    split = WrapperSplit(outside=_fixed_steps(config), config=config, env_state=env_state)
    if not isinstance(config, GymConfig) or not (config.wrappers or env_state):
        return split
    with _wrapped_env(config, env_state) as (env, added):
        chain, saved = layers(env)[:-1], saved_layers(env_state)
        learnt = [depth for depth, each in enumerate(chain) if type(each).__name__ in saved]
        # A raw environment comes with its own wrappers, but not with what they have learnt.
        lacking = {*range(added), *learnt}
        effects = [_effects(each) for each in chain[: max(lacking, default=-1) + 1]]
        for side, conversions in zip(_SIDES, (split.observations, split.actions), strict=True):
            changing = [depth for depth, each in enumerate(effects) if each[side] != Effect.NONE]
            deepest = max(lacking.intersection(changing), default=-1)
            left = [depth for depth in changing if depth <= deepest]
            while left and effects[left[0]][side] == Effect.FUNCTION:
                conversion = _conversion(chain[left[0]], side)
                if not can_apply(conversion):
                    break
                conversions.append(conversion)
                split.places.append((side, left.pop(0)))
            # If the wrappers that are left change the shape, forgetting them raises an error.
            if left and side == "observation" and _changes_shape(chain[left[0]], chain[left[-1]]):
                left = [depth for depth in left if depth in learnt]
            split.easily_missed += [type(chain[depth]).__name__ for depth in left]
    split.observations.reverse()
    inside = [type(chain[depth]).__name__ for _, depth in split.places]
    place = int(config.action_repeat > 1)
    split.outside[place:place] = _calls_except(config, inside)
    return split


def _calls_except(config: GymConfig, inside: list[str]) -> list[str]:
    """The `env.wrappers` with their arguments, without the outermost ones of some class names."""
    calls: list[str] = []
    for path, keywords in reversed(config.wrapper_calls):
        if (name := class_name(path)) in inside:
            inside.remove(name)
            continue
        arguments = ", ".join(f"{key}={value!r}" for key, value in keywords.items())
        calls.insert(0, f"{path}({arguments})" if keywords else path)
    return calls


def class_name(path: str) -> str:
    """The last part of a wrapper's import path."""
    return path.replace(":", ".").rpartition(".")[2]


def changing_wrappers(config: GymConfig) -> dict[str, Effect]:
    """By class name, the `env.wrappers` that change observations or actions, and how."""
    with _wrapped_env(config, None) as (env, added):
        effects = {type(each).__name__: _effects(each).values() for each in layers(env)[:added]}
    return {
        name: Effect.FUNCTION if Effect.FUNCTION in sides else Effect.OTHER
        for name, sides in effects.items()
        if set(sides) != {Effect.NONE}
    }


def _fixed_steps(config: EnvConfig) -> list[str]:
    """What rlx itself does around the simulator."""
    if not isinstance(config, GymConfig):
        stack = getattr(config, "frame_stack", None)
        return [
            f"each action repeated for {config.frames_per_step} frames",
            "frames made grey and resized to 84x84"
            + (f", the last {stack} stacked" if stack else ""),
        ]
    steps = []
    if config.action_repeat > 1:
        steps.append(f"each action repeated {config.action_repeat} times")
    if config.frame_stack > 1:
        steps.append(f"the last {config.frame_stack} observations joined")
    return steps


@contextlib.contextmanager
def _wrapped_env(
    config: GymConfig, env_state: bytes | None
) -> Iterator[tuple[gym.Env[Any, Any], int]]:
    """One environment that is never stepped, and how many of its layers the run has added."""
    with seeded_global_rng(0), warnings.catch_warnings(), make_raw_env(config) as raw:
        warnings.simplefilter("ignore")
        env = add_wrappers(raw, config)
        if config.replay:
            raw.reset(seed=0)  # wrappers may read what a reset sets up
        load_state(env, env_state, only_wrappers=True, frozen=True)
        yield env, len(layers(env)) - len(layers(raw))


class _StandIn(gym.Wrapper[Any, Any, Any, Any]):
    """Replaces the layer beneath a wrapper. It makes up observations, and notes actions."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._observations = iter(_samples(env.observation_space, 100 * _SAMPLES))
        self.shown: Any = None
        self.received: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        self.shown = next(self._observations)
        return copy.deepcopy(self.shown), collections.defaultdict(float)

    def step(self, action: Any) -> Any:
        self.received.append(action)
        observation, info = self.reset()
        return observation, 0.0, False, False, info


def _effects(wrapper: Any) -> dict[str, Effect]:
    """What a wrapper does to each side, as shown by running it on a stand-in."""
    effects = dict.fromkeys(_SIDES, Effect.NONE)
    own = _own_side(wrapper)
    if own is not None:
        if own in _SIDES:
            effects[own] = Effect.FUNCTION if _is_function(wrapper, own) else Effect.OTHER
        return effects
    if isinstance(wrapper, ActionRepeat | RawScore):
        return effects
    beneath = wrapper.env
    wrapper.env = stand_in = _StandIn(beneath)
    try:
        wrapper.reset(seed=0)
        for action in _samples(wrapper.action_space, _SAMPLES):
            stand_in.received.clear()
            observation = wrapper.step(copy.deepcopy(action))[0]
            if not _are_equal(observation, stand_in.shown):
                effects["observation"] = Effect.OTHER
            if not all(_are_equal(each, action) for each in stand_in.received):
                effects["action"] = Effect.OTHER
    except Exception:
        # It needs more than a stand-in gives, so only its class can tell what it leaves alone.
        kinds = gym.ObservationWrapper, gym.ActionWrapper
        sides = [
            side for side, kind in zip(_SIDES, kinds, strict=True) if isinstance(wrapper, kind)
        ]
        return effects | dict.fromkeys(sides or _SIDES, Effect.OTHER)
    finally:
        wrapper.env = beneath
    return effects


def _own_side(wrapper: Any) -> str | None:
    """What a wrapper converts, if it leaves `step` and `reset` to a base class of Gymnasium."""
    bases: dict[str, Any] = {
        "observation": gym.ObservationWrapper,
        "action": gym.ActionWrapper,
        "reward": gym.RewardWrapper,
    }
    own = type(wrapper).step, type(wrapper).reset
    return next((side for side, base in bases.items() if own == (base.step, base.reset)), None)


def _conversion(wrapper: Any, side: str) -> Conversion:
    """The function of a copy of a wrapper, which has only the spaces of what lay beneath it."""
    detached, beneath = copy.copy(wrapper), gym.Env[Any, Any]()
    beneath.observation_space = wrapper.env.observation_space
    beneath.action_space = wrapper.env.action_space
    detached.env = beneath
    if side == "observation":
        spaces = beneath.observation_space, wrapper.observation_space
    else:
        spaces = wrapper.action_space, beneath.action_space
    function = getattr(detached, side)
    # Some wrappers write into their argument.
    return Conversion(detached, lambda value: function(copy.deepcopy(value)), *spaces)


def _is_function(wrapper: Any, side: str) -> bool:
    """Whether each result is the same in any order, and without the simulator."""
    conversion = _conversion(wrapper, side)
    values = list(_samples(conversion.source, _SAMPLES))
    try:
        forwards = [copy.deepcopy(conversion.function(each)) for each in values]
        backwards = [copy.deepcopy(conversion.function(each)) for each in reversed(values)]
    except Exception:
        return False
    return all(map(_are_equal, forwards, reversed(backwards)))


def _changes_shape(outer: Any, inner: Any) -> bool:
    """Whether observations have another layout above some wrappers than beneath them."""
    above, beneath = (
        [(path, leaf.shape) for path, leaf in leaves(each.observation_space)]
        for each in (outer, inner.env)
    )
    return above != beneath


def _samples(space: gym.Space[Any], count: int) -> Iterator[Any]:
    space = copy.deepcopy(space)
    space.seed(0)
    return (space.sample() for _ in range(count))


def _are_equal(one: Any, other: Any) -> bool:
    if isinstance(one, dict) or isinstance(other, dict):
        is_alike = isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys()
        return is_alike and all(_are_equal(one[key], other[key]) for key in one)
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_are_equal, one, other))
    return np.array_equal(one, other, equal_nan=np.asarray(one).dtype.kind == "f")


def fits(value: Any, space: gym.Space[Any]) -> bool:
    """Whether a value, or a batch of values, has the layout of a space."""
    try:
        shapes = [(np.shape(value_at(value, path)), leaf.shape) for path, leaf in _arrays_of(space)]
    except (LookupError, TypeError, ValueError):
        return False
    is_leaf = not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple)
    if is_leaf and isinstance(value, dict):
        return False
    return all(declared in (shape, shape[1:]) for shape, declared in shapes)


def _batch_size(value: Any, space: gym.Space[Any]) -> int | None:
    """None for a single value."""
    path, leaf = _arrays_of(space)[0]
    shape = np.shape(value_at(value, path))
    return shape[0] if len(shape) > len(leaf.shape or ()) else None


def _arrays_of(space: gym.Space[Any]) -> list[tuple[Any, gym.Space[Any]]]:
    return [(path, leaf) for path, leaf in leaves(space) if not is_text(leaf)]
