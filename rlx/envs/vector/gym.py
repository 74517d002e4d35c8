"""Gymnasium environments, stepped one after another."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from rlx.envs.gl import naming_gl_packages, prepare_headless_rendering
from rlx.envs.vector.base import End, Observation, Step, row, stack
from rlx.envs.wrappers import RawScore
from rlx.errors import InputError


class GymVectorEnv:
    """Steps Gymnasium environments in turn, and resets each when its episode ends."""

    def __init__(self, envs: list[gym.Env[Any, Any]], info_keys: list[str]) -> None:
        self._envs = envs
        self._info_keys = info_keys
        self._observation_space = envs[0].observation_space
        self._raw_scores = [score for env in envs if (score := RawScore.inside(env))]

    def spaces(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        return self._observation_space, self._envs[0].action_space

    def reset(self, seeds: Mapping[int, int]) -> dict[int, Observation]:
        observations = {}
        for index, seed in seeds.items():
            observations[index] = self._own_copy(self._envs[index].reset(seed=seed)[0])
        return observations

    def step(self, actions: np.ndarray, reseeds: Mapping[int, int]) -> Step:
        observations, rewards, ends = [], [], []
        for index, env in enumerate(self._envs):
            observation, reward, terminated, truncated, info = env.step(actions[index])
            if terminated or truncated:
                extras = tuple(info.get(key) for key in self._info_keys)
                end = End(index, self._own_copy(observation), not terminated, extras=extras)
                if self._raw_scores:
                    observation, game_over = self._raw_scores[index].reset_outer(
                        env, reseeds.get(index)
                    )
                    end = end._replace(game_over=game_over)
                else:
                    observation, _ = env.reset(seed=reseeds.get(index))
                ends.append(end)
            observations.append(observation)
            rewards.append(reward)
        learnt = np.array(rewards, dtype=np.float64).reshape(len(rewards))
        raw = np.array([each.take() for each in self._raw_scores]) if self._raw_scores else learnt
        return Step(stack(observations, self._observation_space), learnt, raw, ends)

    def call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        return self._envs[0].get_wrapper_attr(name)(*arguments, **keywords)

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _own_copy(self, observation: Observation) -> Observation:
        # An environment may write its next observation into the array that it just returned.
        return row(stack([observation], self._observation_space), 0)


class GymRenderer(GymVectorEnv):
    """One Gymnasium environment that draws its frames. `make` takes the render mode."""

    def __init__(self, make: Callable[[str], gym.Env[Any, Any]]) -> None:
        prepare_headless_rendering()
        with naming_gl_packages():
            super().__init__([make("rgb_array")], [])
        self.frames_per_second: float = self._envs[0].metadata.get("render_fps") or 30

    def frame(self) -> np.ndarray:
        with naming_gl_packages():
            frame: Any = self._envs[0].render()
        if np.ndim(frame) not in (2, 3):
            raise InputError("This environment's render() gives no picture. It needs rgb_array.")
        return np.asarray(frame)
