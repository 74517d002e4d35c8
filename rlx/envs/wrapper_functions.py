"""Finding out which of a run's wrappers a saved policy can apply by itself.

A wrapper that is a pure function of one observation or one action moves "inside" the policy. A
wrapper that has a memory, draws at random or reads the simulator stays "outside", and whoever uses
the policy has to apply it. rlx tells them apart by running each wrapper on made-up values.

A wrapper's "depth" is its position among an environment's layers, where 0 is the outermost.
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
from rlx.envs.adaptation import LeafPath, is_text, leaves, value_at
from rlx.envs.families import describe_preprocessing
from rlx.envs.families.gym import add_wrappers, make_raw_env
from rlx.envs.seeding import seeded_global_rng
from rlx.envs.state import load_state, saved_layers
from rlx.envs.wrappers import (
    ActionRepeat,
    GymEnv,
    GymWrapper,
    RawScore,
    ResetResult,
    StepResult,
    layers,
)
from rlx.errors import InputError

_SAMPLES = 50


class Side(enum.StrEnum):
    """What a wrapper converts. The value is the name of Gymnasium's method for that."""

    OBSERVATION = "observation"
    ACTION = "action"


class Effect(enum.Enum):
    """What a wrapper does to one side."""

    NONE = enum.auto()
    FUNCTION = enum.auto()  # a pure function of the one value
    OTHER = enum.auto()


_BASE_CLASSES: dict[Side, Any] = {
    Side.OBSERVATION: gym.ObservationWrapper,
    Side.ACTION: gym.ActionWrapper,
}


class Conversion(NamedTuple):
    """A wrapper's function, from values in the `source` space to values in the `target` space."""

    wrapper: GymWrapper
    function: Callable[[Any], Any]
    source: gym.Space[Any]
    target: gym.Space[Any]

    def __call__(self, value: Any) -> Any:
        """Convert one value, or a batch of them."""
        count = _batch_size(value, self.source)
        if count is None:
            return self.function(value)
        rows = [self.function(row) for row in iterate(batch_space(self.source, count), value)]
        batch: Any = create_empty_array(self.target, count)
        return concatenate(self.target, rows, batch)


@dataclass
class WrapperSplit:
    """A run's wrappers, split into those inside its policy and those left to the policy's user."""

    # The conversions inside the policy, in the order in which they are applied.
    observations: list[Conversion] = field(default_factory=list)
    actions: list[Conversion] = field(default_factory=list)
    inside: list[tuple[Side, int]] = field(default_factory=list)  # their sides and depths
    outside: list[str] = field(default_factory=list)  # all that is left to the user, in words
    # The wrappers outside that a user could forget without getting an error about a shape.
    easily_missed: list[str] = field(default_factory=list)
    config: EnvConfig | None = None
    env_state: bytes | None = None

    def wrap(self, raw: GymEnv) -> GymEnv:
        """Put the wrappers that stay outside around a raw environment, as training left them."""
        if not isinstance(self.config, GymConfig):
            raise InputError(f"Only a Gymnasium environment can be wrapped. Apply: {self.outside}")
        env = add_wrappers(raw, self.config)
        load_state(env, self.env_state, only_wrappers=True, frozen=True)
        for side, depth in self.inside:
            wrapper = layers(env)[depth]
            setattr(wrapper, side, lambda value: value)
            setattr(wrapper, f"{side}_space", None)  # Gymnasium then uses that of the layer beneath
        return env


def split_wrappers(
    config: EnvConfig,
    env_state: bytes | None,
    can_apply: Callable[[Conversion], bool] = lambda conversion: True,
) -> WrapperSplit:
    """Move wrappers into the policy, outermost first, for as long as it `can_apply` them."""
    split = WrapperSplit(outside=describe_preprocessing(config), config=config, env_state=env_state)
    if not isinstance(config, GymConfig) or not (config.wrappers or env_state):
        return split
    with _spare_env(config, env_state) as (env, added_count):
        wrappers, stateful_names = layers(env)[:-1], saved_layers(env_state)
        names = [type(wrapper).__name__ for wrapper in wrappers]
        stateful = {depth for depth, name in enumerate(names) if name in stateful_names}
        # A user's raw environment lacks the run's wrappers, and the saved state of its own ones.
        missing = stateful.union(range(added_count))
        effects = [_effects(wrapper) for wrapper in wrappers[: max(missing, default=-1) + 1]]
        for side in Side:
            conversions = split.observations if side is Side.OBSERVATION else split.actions
            active = [depth for depth, effect in enumerate(effects) if effect[side] != Effect.NONE]
            deepest = max(missing.intersection(active), default=-1)
            remaining = [depth for depth in active if depth <= deepest]
            while remaining and effects[remaining[0]][side] == Effect.FUNCTION:
                conversion = _conversion(wrappers[remaining[0]], side)
                if not can_apply(conversion):
                    break
                conversions.append(conversion)
                split.inside.append((side, remaining.pop(0)))
            # A user who forgets wrappers that change the shape gets an error, but one who forgets
            # only their saved state does not.
            if side is Side.OBSERVATION and _change_shape([wrappers[depth] for depth in remaining]):
                remaining = [depth for depth in remaining if depth in stateful]
            split.easily_missed += [names[depth] for depth in remaining]
    split.observations.reverse()
    position = 1 if config.action_repeat > 1 else 0  # after the repeat, and before the frame stack
    inside_names = [names[depth] for _, depth in split.inside]
    split.outside[position:position] = _describe_wrappers(config, without=inside_names)
    return split


def changing_wrappers(config: GymConfig) -> dict[str, Effect]:
    """Return, by class name, the `env.wrappers` that change observations or actions, and how."""
    with _spare_env(config, None) as (env, added_count):
        added = layers(env)[:added_count]
        effects = {type(wrapper).__name__: set(_effects(wrapper).values()) for wrapper in added}
    return {
        name: Effect.FUNCTION if Effect.FUNCTION in found else Effect.OTHER
        for name, found in effects.items()
        if found != {Effect.NONE}
    }


def class_name(path: str) -> str:
    """Return the last part of a wrapper's import path."""
    return path.replace(":", ".").rpartition(".")[2]


def fits(value: Any, space: gym.Space[Any]) -> bool:
    """Return whether a value, or a batch of values, has the nesting and the shapes of a space."""
    if isinstance(value, dict) and not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return False
    try:
        shapes = [(np.shape(value_at(value, path)), leaf.shape) for path, leaf in _arrays(space)]
    except (LookupError, TypeError, ValueError):
        return False
    return all(declared in (shape, shape[1:]) for shape, declared in shapes)


def _describe_wrappers(config: GymConfig, without: list[str]) -> list[str]:
    """Return `env.wrappers` as text, but skip the outermost one for each name in `without`."""
    calls: list[str] = []
    for path, kwargs in reversed(config.wrapper_calls):
        if class_name(path) in without:
            without.remove(class_name(path))
            continue
        arguments = ", ".join(f"{key}={value!r}" for key, value in kwargs.items())
        calls.insert(0, f"{path}({arguments})" if kwargs else path)
    return calls


@contextlib.contextmanager
def _spare_env(config: GymConfig, env_state: bytes | None) -> Iterator[tuple[GymEnv, int]]:
    """Yield an environment that is never stepped, and the number of layers that the run added."""
    with seeded_global_rng(0), warnings.catch_warnings(), make_raw_env(config) as raw:
        warnings.simplefilter("ignore")
        env = add_wrappers(raw, config)
        if config.replay:
            raw.reset(seed=0)  # wrappers may read what a reset sets up
        load_state(env, env_state, only_wrappers=True, frozen=True)
        yield env, len(layers(env)) - len(layers(raw))


def _effects(wrapper: GymWrapper) -> dict[Side, Effect]:
    """Return what a wrapper does to each side."""
    effects = dict.fromkeys(Side, Effect.NONE)
    if _only_converts(wrapper, gym.RewardWrapper) or isinstance(wrapper, ActionRepeat | RawScore):
        return effects
    for side, base in _BASE_CLASSES.items():
        if _only_converts(wrapper, base):
            return effects | {side: Effect.FUNCTION if _is_pure(wrapper, side) else Effect.OTHER}
    beneath = wrapper.env
    wrapper.env = stand_in = _StandIn(beneath)
    try:
        wrapper.reset(seed=0)
        for action in _samples(wrapper.action_space, _SAMPLES):
            stand_in.actions.clear()
            observation = wrapper.step(copy.deepcopy(action))[0]
            if not _are_equal(observation, stand_in.last_observation):
                effects[Side.OBSERVATION] = Effect.OTHER
            if not all(_are_equal(received, action) for received in stand_in.actions):
                effects[Side.ACTION] = Effect.OTHER
    except Exception:
        # The wrapper needs the real simulator, so only its base class tells what it leaves alone.
        sides = [side for side, base in _BASE_CLASSES.items() if isinstance(wrapper, base)]
        return effects | dict.fromkeys(sides or Side, Effect.OTHER)
    finally:
        wrapper.env = beneath
    return effects


class _StandIn(GymWrapper):
    """Replaces the layer beneath a wrapper. It makes up observations, and records actions."""

    def __init__(self, env: GymEnv) -> None:
        super().__init__(env)
        self.last_observation: Any = None
        self.actions: list[Any] = []
        self._observations = _samples(env.observation_space, 100 * _SAMPLES)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self, **_: Any) -> ResetResult:
        self.last_observation = next(self._observations)
        return copy.deepcopy(self.last_observation), collections.defaultdict(float)

    def step(self, action: Any) -> StepResult:
        self.actions.append(action)
        observation, info = self.reset()
        return observation, 0.0, False, False, info


def _only_converts(wrapper: GymWrapper, base: Any) -> bool:
    """Return whether a wrapper leaves `step` and `reset` to one of Gymnasium's base classes."""
    return (type(wrapper).step, type(wrapper).reset) == (base.step, base.reset)


def _conversion(wrapper: GymWrapper, side: Side) -> Conversion:
    """Return the function of a copy of a wrapper, which has only spaces beneath it."""
    detached, beneath = copy.copy(wrapper), GymEnv()
    beneath.observation_space = wrapper.env.observation_space
    beneath.action_space = wrapper.env.action_space
    detached.env = beneath
    if side is Side.OBSERVATION:
        source, target = beneath.observation_space, wrapper.observation_space
    else:
        source, target = wrapper.action_space, beneath.action_space
    function = getattr(detached, side)
    # Some wrappers write into their argument.
    return Conversion(detached, lambda value: function(copy.deepcopy(value)), source, target)


def _is_pure(wrapper: GymWrapper, side: Side) -> bool:
    """Return whether a conversion needs no simulator, and gives the same results in any order."""
    conversion = _conversion(wrapper, side)
    values = list(_samples(conversion.source, _SAMPLES))
    try:
        forwards = [copy.deepcopy(conversion.function(value)) for value in values]
        backwards = [copy.deepcopy(conversion.function(value)) for value in reversed(values)]
    except Exception:
        return False
    return all(map(_are_equal, forwards, reversed(backwards)))


def _change_shape(wrappers: list[GymWrapper]) -> bool:
    """Return whether observations have other shapes above some wrappers than beneath them."""
    if not wrappers:
        return False
    above, beneath = (
        [(path, leaf.shape) for path, leaf in leaves(layer.observation_space)]
        for layer in (wrappers[0], wrappers[-1].env)
    )
    return above != beneath


def _samples(space: gym.Space[Any], count: int) -> Iterator[Any]:
    space = copy.deepcopy(space)
    space.seed(0)
    return (space.sample() for _ in range(count))


def _are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict) or isinstance(b, dict):
        has_same_keys = isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys()
        return has_same_keys and all(_are_equal(a[key], b[key]) for key in a)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    return np.array_equal(a, b, equal_nan=np.asarray(a).dtype.kind == "f")


def _batch_size(value: Any, space: gym.Space[Any]) -> int | None:
    """Return the length of a batch, or None for a single value."""
    path, leaf = _arrays(space)[0]
    shape = np.shape(value_at(value, path))
    return shape[0] if len(shape) > len(leaf.shape or ()) else None


def _arrays(space: gym.Space[Any]) -> list[tuple[LeafPath, gym.Space[Any]]]:
    return [(path, leaf) for path, leaf in leaves(space) if not is_text(leaf)]
