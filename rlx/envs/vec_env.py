"""rlx's environments as SB3 sees them."""

import inspect
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Env, Space
from stable_baselines3.common.vec_env.base_vec_env import (
    VecEnv,
    VecEnvIndices,
    VecEnvObs,
    VecEnvStepReturn,
)

from rlx.config.environments import family_of
from rlx.envs.tracker import Episode, EpisodeTracker
from rlx.envs.vector.base import Call, Step

_NO_INFO: dict[str, Any] = {}


class SpacesVecEnv(VecEnv):
    """Has spaces but no environments: enough to build a model, or to load its statistics."""

    def __init__(
        self,
        count: int,
        observation_space: Space[Any],
        action_space: Space[Any],
        stacks_frames: bool = False,
        adaptation_recipe: dict[str, Any] | None = None,
    ) -> None:
        self.adaptation_recipe = adaptation_recipe
        self._attributes = {"render_mode": None, "stacks_frames": stacks_frames}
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
    """The training environments. It reports the episodes that end in a step to `on_episodes`.

    Steps carry the environments' own `infos` only if the tracker collects them.
    """

    def __init__(
        self,
        tracker: EpisodeTracker,
        on_episodes: Callable[[list[Episode]], None],
        elapsed: Callable[[], float] = lambda: 0.0,
    ) -> None:
        pool, stacks_frames = tracker.pool, family_of(tracker.config).stacks_frames
        spaces = pool.observation_space, pool.action_space
        super().__init__(pool.count, *spaces, stacks_frames, pool.call([0], Call("recipe"))[0])
        self.seconds_stepping = 0.0
        self._tracker, self._on_episodes, self._elapsed = tracker, on_episodes, elapsed
        self._reward_scale = tracker.config.reward_scale

    @property
    def envs(self) -> list[Any]:
        """The environments themselves, as SB3's DummyVecEnv has them."""
        envs = self._tracker.pool.inline_envs()
        if envs is None:
            raise AttributeError(
                "The environments are not Python objects in this process. Use get_attr, set_attr "
                "and env_method, or with a Gymnasium environment hardware.vec=inline."
            )
        self._note_direct_access("training_env.envs")
        return envs

    def reset(self) -> VecEnvObs:
        return self._tracker.reset()

    def step_wait(self) -> VecEnvStepReturn:
        start = time.perf_counter()
        step, episodes = self._tracker.step(self._actions)
        self.seconds_stepping += time.perf_counter() - start
        if episodes:
            self._on_episodes(episodes)
        dones = np.zeros(self.num_envs, dtype=bool)
        infos = [_NO_INFO] * self.num_envs if step.infos is None else self._infos(step, episodes)
        for end in step.ends:
            dones[end.env] = True
            infos[end.env] = infos[end.env] | {
                "terminal_observation": end.final_observation,
                "TimeLimit.truncated": end.truncated,
            }
        rewards = step.rewards if self._reward_scale == 1 else step.rewards * self._reward_scale
        return step.observations, rewards.astype(np.float32), dones, infos

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        if attr_name in self._attributes:
            return super().get_attr(attr_name, indices)
        values = self._call(indices, Call("get", attr_name))
        if any(isinstance(value, Env) or inspect.ismethod(value) for value in values):
            self._note_direct_access(f"get_attr({attr_name!r})")
        return values

    def has_attr(self, attr_name: str) -> bool:
        return attr_name in self._attributes or all(self._call(None, Call("has", attr_name)))

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._call(indices, Call("set", attr_name, (value,)))

    def env_method(
        self, method_name: str, *arguments: Any, indices: VecEnvIndices = None, **keywords: Any
    ) -> list[Any]:
        answers = self._call(indices, Call("method", method_name, arguments, keywords))
        # HER asks for the rewards of other goals, and learns from them beside the real ones.
        if method_name == "compute_reward" and self._reward_scale != 1:
            return [each * self._reward_scale for each in answers]
        return answers

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        name = f"{wrapper_class.__module__}.{wrapper_class.__qualname__}"
        return self._call(indices, Call("is_wrapped", name))

    def close(self) -> None:
        self._tracker.pool.close()

    def _call(self, indices: VecEnvIndices, call: Call) -> list[Any]:
        envs = [range(self.num_envs)[index] for index in self._get_indices(indices)]
        return self._tracker.call(envs, call)

    def _infos(self, step: Step, episodes: list[Episode]) -> list[dict[str, Any]]:
        """As SB3's DummyVecEnv over its Monitor would give them."""
        infos = [info | {"TimeLimit.truncated": False} for info in step.infos or []]
        for env, score, length, extras in episodes:
            result = {"r": round(score, 6), "l": length, "t": round(self._elapsed(), 6)}
            keys = self._tracker.config.info_columns
            infos[env]["episode"] = result | dict(zip(keys, extras, strict=True))
        return infos

    def _note_direct_access(self, way: str) -> None:
        self._tracker.journal.calls.gap = (
            f"{way} gave out the environments themselves, so rlx cannot know what was done to "
            "them; it can with set_attr and env_method"
        )
