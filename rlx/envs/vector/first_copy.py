"""Gymnasium's interface to a simulator that rlx has only as a `VectorEnv`."""

from typing import Any

import gymnasium as gym
import numpy as np

from rlx.envs.vector.base import Observation, VectorEnv, map_nested, take_rows
from rlx.envs.wrappers import ResetResult, StepResult


class FirstCopy(gym.Env[Any, Any]):
    """The only copy of a `VectorEnv`, as a single environment. Its rewards are the raw ones."""

    def __init__(self, envs: VectorEnv) -> None:
        self._envs = envs
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        self._next_start: Observation = None  # of the episode that the last step has begun
        if envs.has_attr([0], "metadata")[0]:
            self.metadata = envs.get_attr([0], "metadata")[0]
        if envs.has_attr([0], "action_masks")[0]:
            self.action_masks = lambda: envs.env_method([0], "action_masks")[0]

    def reset(self, *, seed: int | None = None, options: object = None) -> ResetResult:
        start, self._next_start = self._next_start, None
        if seed is not None or start is None:
            start = take_rows(self._envs.reset([0], [seed or 0]), 0)
        return start, {}

    def step(self, action: Any) -> StepResult:
        actions = map_nested(lambda part: np.asarray(part)[None], action)
        step = self._envs.step(actions, with_infos=True)
        observation, reward = take_rows(step.observations, 0), float(step.scores[0])
        info = step.infos[0] if step.infos else {}
        if not (step.ended and step.ended.game_over[0]):
            return observation, reward, False, False, info
        self._next_start, truncated = observation, bool(step.ended.truncated[0])
        return take_rows(step.ended.final_observations, 0), reward, not truncated, truncated, info

    def render(self) -> Any:
        return self._envs.render([0])[0]

    def close(self) -> None:
        self._envs.close()
