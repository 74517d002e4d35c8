"""One Gymnasium environment among those that are stepped together."""

import array
import copy
from types import ModuleType
from typing import Any

import gymnasium as gym

from rlx.envs.checks.trial import try_out
from rlx.envs.fingerprint import add_to_checksum, attribute_checksums
from rlx.envs.gl import naming_gl_packages, prepare_headless_rendering
from rlx.envs.global_rng import GlobalRng
from rlx.envs.journal import LONGEST_REPLAY
from rlx.envs.spaces.adaptation import Adapted
from rlx.envs.state import copy_state, load_state, numbers_of
from rlx.envs.vector.base import Call, EnvSnapshot, Observation
from rlx.envs.wrappers import RawScore, as_number, layers
from rlx.system.user_code import code_objects, source_checksums, user_classes, user_modules

_SPACES = "observation_space", "action_space"
# A step adds one entry, and a reset another.
_LONGEST_TRAIL = 2 * LONGEST_REPLAY + 1


class Instance:
    """An environment made of known libraries' classes, which draw only from its own generator."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self.env, self.raw_score = env, RawScore.inside(env)
        self.step: Any = env.step
        self._state_at_seed: bytes | None = None
        self._reset_info: dict[str, Any] = {}

    def reset(self, seed: int | None, *, after_end: bool) -> tuple[Observation, bool]:
        """Returns the first observation, and whether the game itself has started anew."""
        state = None if seed is None else copy_state(self.env)
        if self.raw_score:
            first, is_new_game = self.raw_score.reset_outer(self.env, seed, after_end)
        else:
            first, is_new_game = self.env.reset(seed=seed), True
        observation, self._reset_info = first
        if seed is not None and (is_new_game or not after_end):
            self._state_at_seed = state
        return observation, is_new_game or not after_end

    def call(self, call: Call) -> Any:
        """Do something to the environment."""
        env = self.env
        match call.kind:
            case "get":
                return env.get_wrapper_attr(call.name)
            case "set":
                # A plain setattr would leave the value on the outermost wrapper, unread.
                owners = [each for each in layers(env) if hasattr(each, call.name)]
                setattr(next(iter(owners), env.unwrapped), call.name, *call.arguments)
            case "has":
                return env.has_wrapper_attr(call.name)
            case "method":
                return env.get_wrapper_attr(call.name)(*call.arguments, **call.keywords or {})
            case "is_wrapped":
                return any(call.name in _class_names(type(each)) for each in layers(env))
            case "render":
                return _picture(env)
            case "reset_info":
                return self._reset_info
            case "state":
                return copy_state(env)
            case "load_state":
                return load_state(env, *call.arguments, **call.keywords or {})
            case "snapshot":
                return self.snapshot()
            case "recipe":
                return env.adaptation.recipe if isinstance(env, Adapted) else None
            case "try_out":
                return try_out(env, *call.arguments)
        return None

    def snapshot(self) -> EnvSnapshot | None:
        """What a checkpoint keeps of the environment, besides its seed and actions."""
        state = copy_state(self.env)
        return EnvSnapshot(self._state_at_seed, state) if state else None


class UsersInstance(Instance):
    """An environment with users' code in it. It has global generators of its own, and checksums."""

    def __init__(self, env: gym.Env[Any, Any], seed: int) -> None:
        super().__init__(env)
        self.step = self._step
        classes = user_classes(layers(env))
        self._sources = source_checksums(classes)
        self.with_torch = _uses_torch(classes)
        self._rng = GlobalRng(seed, with_torch=self.with_torch)
        self._history, self._trail = 0, array.array("I")
        self._first_attributes: dict[str, int] | None = None
        self._attributes_at_seed: dict[str, int] = {}
        wrappers = enumerate(layers(env)[:-1])
        self._first_numbers = {
            at: numbers_of(each) for at, each in wrappers if user_classes([each])
        }
        for name in _SPACES:
            # A space that is a class's attribute would share its generator with the other copies.
            if isinstance(getattr(type(env.unwrapped), name, None), gym.Space):
                setattr(env.unwrapped, name, copy.deepcopy(getattr(env.unwrapped, name)))

    def reset(self, seed: int | None, *, after_end: bool) -> tuple[Observation, bool]:
        rng = self._rng
        if seed is not None:
            rng = GlobalRng(seed, with_torch=self.with_torch)
            for number, name in enumerate(_SPACES, 1):
                for layer in self.env, self.env.unwrapped:
                    if isinstance(space := getattr(layer, name, None), gym.Space):
                        space.seed(seed + (number << 32))
        with rng:
            observation, is_new_game = super().reset(seed, after_end=after_end)
        if seed is not None and is_new_game:
            self._rng, self._history, self._trail = rng, 0, array.array("I")
            self._attributes_at_seed = attribute_checksums(layers(self.env))
        self._history = add_to_checksum(observation, self._history)
        self._trail.append(self._history)
        if self._first_attributes is None:
            self._first_attributes = self._attributes_at_seed
        return observation, is_new_game

    def call(self, call: Call) -> Any:
        if call.kind == "history":
            return len(self._trail), self._history
        with self._rng:
            if call.kind == "state":
                return copy_state(self.env, self._first_numbers)
            return super().call(call)

    def snapshot(self) -> EnvSnapshot:
        attributes, first = attribute_checksums(layers(self.env)), self._first_attributes or {}
        return EnvSnapshot(
            self._state_at_seed,
            copy_state(self.env),
            self._history,
            self._sources,
            attributes,
            # What never changes, such as a port or a process id, is no state.
            [name for name in attributes if attributes[name] != first.get(name)],
            self._trail.tobytes(),
            self._attributes_at_seed,
        )

    def _step(self, action: Any) -> Any:
        with self._rng:
            result = self.env.step(action)
        self._history = add_to_checksum(result[1], add_to_checksum(result[0], self._history))
        if len(self._trail) < _LONGEST_TRAIL:
            self._trail.append(self._history)
        return (
            result if type(result[1]) is float else (result[0], as_number(result[1]), *result[2:])
        )


def _picture(env: gym.Env[Any, Any]) -> Any:
    """Render as `rgb_array`. Environments train with no mode, so that steps draw nothing."""
    prepare_headless_rendering()
    inner = env.unwrapped
    mode, inner.render_mode = inner.render_mode, inner.render_mode or "rgb_array"
    try:
        with naming_gl_packages():
            return env.render()
    finally:
        inner.render_mode = mode


def _uses_torch(classes: list[type]) -> bool:
    """Whether the classes' code names torch. Swapping its generator is too slow to do for all."""
    in_scope = [each for module in user_modules(classes) for each in vars(module).values()]
    names = {each.__name__ for each in in_scope if isinstance(each, ModuleType)}
    names |= {name for cls in classes for code in code_objects(cls) for name in code.co_names}
    return not names.isdisjoint(["torch", "th"])


def _class_names(cls: type) -> list[str]:
    # Names, because sending SB3's own class to a worker would load torch there.
    return [f"{each.__module__}.{each.__qualname__}" for each in cls.__mro__]
