"""rlx's environments as SB3 sees them."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space
from stable_baselines3.common.vec_env.base_vec_env import (
    VecEnv,
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
)

from rlx.config.environments import EnvConfig, family_of
from rlx.envs.tracker import Episode, EpisodeTracker

_NO_INFO: dict[str, Any] = {}


class SpacesVecEnv(VecEnv):
    """Has spaces but no environments: enough to build a model, or to load its statistics."""

    def __init__(
        self, config: EnvConfig, count: int, observation_space: Space[Any], action_space: Space[Any]
    ) -> None:
        self._attributes = {"render_mode": None, "stacks_frames": family_of(config).stacks_frames}
        super().__init__(count, observation_space, action_space)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name not in self._attributes:
            raise AttributeError(attr_name)
        return [self._attributes[attr_name] for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise AttributeError(attr_name)

    def env_method(
        self, method_name: str, *arguments: Any, indices: VecEnvIndices = None, **keywords: Any
    ) -> list[Any]:
        raise AttributeError(method_name)

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def reset(self) -> VecEnvObs:
        raise TypeError("there are no environments to step")

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        raise TypeError("there are no environments to step")

    def close(self) -> None:
        pass


class TrainingVecEnv(SpacesVecEnv):
    """The training environments. It reports the episodes that end in a step to `on_episodes`."""

    def __init__(
        self, tracker: EpisodeTracker, on_episodes: Callable[[list[Episode]], None]
    ) -> None:
        pool = tracker.pool
        super().__init__(tracker.config, pool.count, pool.observation_space, pool.action_space)
        self.seconds_stepping = 0.0
        self.stepping_since: float | None = None
        self._tracker, self._on_episodes = tracker, on_episodes
        self._reward_scale = tracker.config.reward_scale

    def reset(self) -> VecEnvObs:
        return self._tracker.reset()

    def step_wait(self) -> VecEnvStepReturn:
        self.stepping_since = start = time.perf_counter()
        step, episodes = self._tracker.step(self._actions)
        self.stepping_since = None
        self.seconds_stepping += time.perf_counter() - start
        if episodes:
            self._on_episodes(episodes)
        dones = np.zeros(self.num_envs, dtype=bool)
        infos = [_NO_INFO] * self.num_envs
        for end in step.ends:
            dones[end.env] = True
            infos[end.env] = {
                "terminal_observation": end.final_observation,
                "TimeLimit.truncated": end.truncated,
            }
        rewards = step.rewards if self._reward_scale == 1 else step.rewards * self._reward_scale
        return step.observations, rewards.astype(np.float32), dones, infos

    def env_method(
        self, method_name: str, *arguments: Any, indices: VecEnvIndices = None, **keywords: Any
    ) -> list[Any]:
        """Only the first environment answers, which is what HER asks of `compute_reward`."""
        return [self._tracker.pool.call(method_name, *arguments, **keywords)]

    def close(self) -> None:
        self._tracker.pool.close()
