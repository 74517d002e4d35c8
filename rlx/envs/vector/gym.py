"""Gymnasium environments, stepped one after another."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rlx.envs.gl import naming_gl_packages, prepare_headless_rendering
from rlx.envs.vector.base import Call, End, Observation, Step, row, stack
from rlx.envs.wrappers import RawScore, StepResult, layers
from rlx.errors import InputError


class GymVectorEnv:
    """Steps Gymnasium environments in turn, and resets each when its episode ends."""

    def __init__(self, envs: list[gym.Env[Any, Any]], info_keys: list[str]) -> None:
        self.envs = envs
        self._stepped: list[Any] = list(envs)
        self._info_keys = info_keys
        self._observation_space = envs[0].observation_space
        self._raw_scores = [score for env in envs if (score := RawScore.inside(env))]
        self._stateful = [[each for each in layers(env) if _has_state(each)] for env in envs]
        self._state_at_seed: dict[int, bytes | None] = {}

    def spaces(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        return self._observation_space, self.envs[0].action_space

    def reset(self, seeds: Mapping[int, int]) -> dict[int, Observation]:
        observations = {}
        for index, seed in seeds.items():
            env = self._stepped[index] = self.envs[index]
            self._state_at_seed[index] = self._state(index)
            self._any_observation = self._own_copy(env.reset(seed=seed)[0])
            observations[index] = self._any_observation
        return observations

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int], with_infos: bool = False
    ) -> Step:
        observations, rewards, ends = [], [], []
        infos: list[dict[str, Any]] | None = [] if with_infos else None
        for index, env in enumerate(self._stepped):
            observation, reward, terminated, truncated, info = env.step(actions[index])
            if infos is not None:
                infos.append(dict(info))
            if terminated or truncated:
                extras = tuple(info.get(key) for key in self._info_keys)
                final = self._own_copy(observation)
                observation, game_over = self._reset_after_end(index, reseeds.get(index))
                ends.append(End(index, final, not terminated, game_over, extras))
            observations.append(observation)
            rewards.append(reward)
        learnt = np.array(rewards, dtype=np.float64).reshape(len(rewards))
        raw = np.array([each.take() for each in self._raw_scores]) if self._raw_scores else learnt
        return Step(stack(observations, self._observation_space), learnt, raw, ends, infos)

    def call(self, envs: Sequence[int], call: Call) -> list[Any]:
        return [self._call(index, call) for index in envs]

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _reset_after_end(self, index: int, seed: int | None) -> tuple[Observation, bool]:
        """Returns the first observation, and whether the game itself has started anew."""
        env, state = self.envs[index], None if seed is None else self._state(index)
        if self._raw_scores:
            observation, game_over = self._raw_scores[index].reset_outer(env, seed)
        else:
            observation, game_over = env.reset(seed=seed)[0], True
        if seed is not None and game_over:
            self._state_at_seed[index] = state
        return observation, game_over

    def _call(self, index: int, call: Call) -> Any:
        env = self.envs[index]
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
            case "pause":
                self._stepped[index] = _Paused(self._any_observation)
            case "state":
                return self._state_at_seed.get(index)
            case "load_state":
                saved = pickle.loads(*call.arguments)
                for layer, (name, state) in zip(self._stateful[index], saved, strict=False):
                    if type(layer).__name__ == name:
                        layer.load_state_dict(state)
        return None

    def _state(self, index: int) -> bytes | None:
        states = [(type(each).__name__, each.state_dict()) for each in self._stateful[index]]
        return pickle.dumps(states) if states else None

    def _own_copy(self, observation: Observation) -> Observation:
        # An environment may write its next observation into the array that it just returned.
        return row(stack([observation], self._observation_space), 0)


class _Paused:
    def __init__(self, observation: Observation) -> None:
        self._observation = observation

    def step(self, action: Any) -> StepResult:
        return self._observation, 0.0, False, False, {}


def _has_state(layer: object) -> bool:
    return hasattr(type(layer), "state_dict") and hasattr(type(layer), "load_state_dict")


def _class_names(cls: type) -> list[str]:
    # Names, because sending SB3's own class to a worker would load torch there.
    return [f"{each.__module__}.{each.__qualname__}" for each in cls.__mro__]


class GymRenderer(GymVectorEnv):
    """One Gymnasium environment that draws its frames. `make` takes the render mode."""

    def __init__(self, make: Callable[[str], gym.Env[Any, Any]]) -> None:
        prepare_headless_rendering()
        with naming_gl_packages():
            super().__init__([make("rgb_array")], [])
        self.frames_per_second: float = self.envs[0].metadata.get("render_fps") or 30

    def frame(self) -> np.ndarray:
        with naming_gl_packages():
            frame: Any = self.envs[0].render()
        if np.ndim(frame) not in (2, 3):
            raise InputError("This environment's render() gives no picture. It needs rgb_array.")
        return np.asarray(frame)
