"""Gymnasium environments, stepped one after another."""

import contextlib
import copy
import functools
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rlx.envs.gl import naming_gl_packages, prepare_headless_rendering
from rlx.envs.global_rng import preserved_global_rng, seeded_global_rng
from rlx.envs.vector.base import Call, End, Observation, Step, row, stack
from rlx.envs.vector.instance import Instance, UsersInstance
from rlx.envs.wrappers import info_term, layers
from rlx.errors import InputError
from rlx.system.user_code import user_classes


class GymVectorEnv:
    """Steps Gymnasium environments in turn, and resets each when its episode ends.

    One is made for each of `seeds`, which fix what its constructor draws. `is_users` says that
    `make` may have put users' functions into libraries' wrappers.
    """

    def __init__(
        self,
        make: Callable[[], gym.Env[Any, Any]],
        seeds: Sequence[int],
        info_keys: Sequence[str],
        info_sums: Sequence[str] = (),
        *,
        is_users: bool = False,
    ) -> None:
        self._instances: list[Instance] = []
        self._preserving_rng: Callable[[], Any] = contextlib.nullcontext
        with contextlib.ExitStack() as built:
            for seed in seeds:
                with seeded_global_rng(seed):
                    env = make()
                built.callback(env.close)
                if is_users or user_classes(layers(env)):
                    self._instances.append(instance := UsersInstance(env, seed))
                    self._preserving_rng = functools.partial(
                        preserved_global_rng, with_torch=instance.with_torch
                    )
                else:
                    self._instances.append(Instance(env))
            built.pop_all()
        self.envs = [each.env for each in self._instances]
        self._steps = [each.step for each in self._instances]
        self._info_keys, self._summed = info_keys, info_sums
        self._sums = np.zeros((len(seeds), len(info_sums)))
        self._observation_space = self.envs[0].observation_space
        self._raw_scores = [each.raw_score for each in self._instances if each.raw_score]

    def spaces(self) -> tuple[gym.Space[Any], gym.Space[Any]]:
        # Copies, since the agent and the environment may both sample from them.
        return copy.deepcopy((self._observation_space, self.envs[0].action_space))

    def reset(self, seeds: Mapping[int, int]) -> dict[int, Observation]:
        observations = {}
        with self._preserving_rng():
            for index, seed in seeds.items():
                instance = self._instances[index]
                self._steps[index], self._sums[index] = instance.step, 0
                self._any_observation = self._own_copy(instance.reset(seed, after_end=False)[0])
                observations[index] = self._any_observation
        return observations

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int], with_infos: bool = False
    ) -> Step:
        observations, rewards, ends = [], [], []
        infos: list[dict[str, Any]] | None = [] if with_infos else None
        with self._preserving_rng():
            for index, step in enumerate(self._steps):
                observation, reward, terminated, truncated, info = step(actions[index])
                if infos is not None:
                    infos.append(dict(info))
                if self._summed:
                    self._sums[index] += [info_term(info, key) for key in self._summed]
                if terminated or truncated:
                    extras = *map(info.get, self._info_keys), *self._sums[index].round(6).tolist()
                    final, instance = self._own_copy(observation), self._instances[index]
                    observation, game_over = instance.reset(reseeds.get(index), after_end=True)
                    ends.append(End(index, final, not terminated, game_over, extras))
                    if game_over:
                        self._sums[index] = 0
                observations.append(observation)
                rewards.append(reward)
        learnt = np.array(rewards, dtype=np.float64).reshape(len(rewards))
        raw = np.array([each.take() for each in self._raw_scores]) if self._raw_scores else learnt
        return Step(stack(observations, self._observation_space), learnt, raw, ends, infos)

    def call(self, envs: Sequence[int], call: Call) -> list[Any]:
        if call.kind == "light_rng" and isinstance(self._preserving_rng, functools.partial):
            self._preserving_rng = functools.partial(self._preserving_rng, in_full=False)
        if call.kind == "pause":
            for index in envs:
                self._steps[index] = lambda action: (self._any_observation, 0.0, False, False, {})
        with self._preserving_rng():
            return [self._instances[index].call(call) for index in envs]

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _own_copy(self, observation: Observation) -> Observation:
        # An environment may write its next observation into the array that it just returned.
        return row(stack([observation], self._observation_space), 0)


class GymRenderer(GymVectorEnv):
    """One Gymnasium environment that draws its frames. `make` takes the render mode.

    One of its steps is `frames_per_step` of the simulator's, times those that its wrappers skip.
    """

    def __init__(
        self,
        make: Callable[[str], gym.Env[Any, Any]],
        seed: int,
        frames_per_step: int,
        *,
        is_users: bool = False,
    ) -> None:
        prepare_headless_rendering()
        with naming_gl_packages(), warnings.catch_warnings():
            # `frame` finds out whether it can draw, and names the remedy.
            warnings.filterwarnings("ignore", ".*not in the possible render_modes")
            super().__init__(lambda: make("rgb_array"), [seed], [], is_users=is_users)
        self._rate = _frames_per_second(self.envs[0]) / frames_per_step
        self._inner_steps = 1

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int], with_infos: bool = False
    ) -> Step:
        step = super().step(actions, reseeds, with_infos)
        for score in self._raw_scores:
            self._inner_steps = max(self._inner_steps, score.steps_taken)
        return step

    def steps_per_second(self) -> float:
        return self._rate / self._inner_steps

    def frame(self) -> np.ndarray:
        frame: Any = None
        with naming_gl_packages(), contextlib.suppress(NotImplementedError):
            frame = self.envs[0].render()
        if np.ndim(frame) not in (2, 3):
            raise InputError(
                "This environment cannot render, so it has no video. Give it a method render() "
                "that returns an array of height x width x 3 bytes."
            )
        return np.asarray(frame)


def _frames_per_second(env: gym.Env[Any, Any]) -> float:
    """The environment's steps in a second of its own time. render_fps is a rate for watching."""
    inner: Any = env.unwrapped
    packages = {each.__module__ for each in type(inner).__mro__}
    if "ale_py.env" in packages:
        skip = inner._frameskip
        return 60 / (skip if isinstance(skip, int) else statistics.mean(range(*skip)))
    if any(each.startswith("gymnasium.envs.") for each in packages) and hasattr(inner, "dt"):
        return 1 / float(inner.dt)
    return float(env.metadata.get("render_fps") or 30)
