"""A `VectorEnv` over one of Gymnasium's MuJoCo tasks, whose copies step in one call into MuJoCo."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rlx.envs.mujoco_tasks import Info, Task
from rlx.envs.vector.base import EndedEpisodes, Step, VectorEnv, qualified_name
from rlx.envs.wrappers import GymEnv, info_term, layers

_NO_LIMIT = 2**62
# The attributes that are the same in every copy, and at every step.
_CONSTANTS = "spec", "metadata", "render_mode", "observation_space", "action_space", "dt"


class MujocoVectorEnv(VectorEnv):
    """Gives what a `GymVectorEnv` over copies of `env` would. `env` itself is never stepped.

    `limit` is the step at which an episode is truncated.
    """

    def __init__(
        self,
        env: GymEnv,
        task: Task,
        limit: int | None,
        info_keys: Sequence[str] = (),
        info_sums: Sequence[str] = (),
    ) -> None:
        self.task, self._env, self._limit = task, env, limit or _NO_LIMIT
        self.num_envs = count = len(task.qpos)
        self.observation_space = copy.deepcopy(env.observation_space)
        self.action_space = copy.deepcopy(env.action_space)
        self._generators = [np.random.default_rng(index) for index in range(count)]
        self._steps = 0
        self._truncated_at = np.full(count, self._limit)  # a value of `_steps`
        self._is_running = np.ones(count, dtype=bool)
        self._reset_infos: list[dict[str, Any]] = [{} for _ in range(count)]
        self._info_keys, self._sum_keys = info_keys, info_sums
        self._sums = np.zeros((count, len(info_sums)))

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> np.ndarray:
        indices = list(indices)
        self._set_running(indices, True)
        self._start_episodes(indices, dict(zip(indices, seeds, strict=True)))
        return self.task.observe()[indices]

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int] = {}, with_infos: bool = False
    ) -> Step:
        task = self.task
        if actions.shape != task.ctrl.shape:  # MuJoCo's array would broadcast them
            raise ValueError(f"the actions have the shape {actions.shape}, not {task.ctrl.shape}")
        rewards, terminated, info = task.step(actions)
        observations = task.observe()
        self._steps += 1
        is_over = terminated | (self._truncated_at <= self._steps)
        if task.running is not None:
            is_over &= self._is_running
        (indices,) = is_over.nonzero()

        if with_infos or self._sum_keys or (self._info_keys and indices.size):
            info = task.position_info() | info
        infos = [_info_of(info, index) for index in self.indices] if with_infos else None
        if self._sum_keys:
            self._add_to_sums(info)
        if not indices.size:
            return Step(observations, rewards, rewards, None, infos)

        copies = indices.tolist()
        extras = [self._extras(info, index) for index in copies]
        truncated, game_over = ~terminated[indices], is_over[indices]
        ended = EndedEpisodes(indices, observations[indices], truncated, game_over, extras)
        self._start_episodes(copies, reseeds)
        return Step(task.observe(), rewards, rewards, ended, infos)

    def close(self) -> None:
        self._env.close()

    def pause(self, indices: Sequence[int]) -> None:
        self._set_running(list(indices), False)

    def get_attr(self, indices: Sequence[int], name: str) -> list[Any]:
        if name not in _CONSTANTS:
            raise AttributeError(
                f"Native MuJoCo environments have no {name}, only {', '.join(_CONSTANTS)}. "
                "For Gymnasium's own objects, use hardware.vec=inline."
            )
        return [self._env.get_wrapper_attr(name) for _ in indices]

    def set_attr(self, indices: Sequence[int], name: str, value: object) -> None:
        raise AttributeError(
            f"{name} cannot be set on native MuJoCo environments. Use hardware.vec=inline."
        )

    def has_attr(self, indices: Sequence[int], name: str) -> list[bool]:
        return [name in _CONSTANTS for _ in indices]

    def is_wrapped(self, indices: Sequence[int], wrapper: str) -> list[bool]:
        names = {qualified_name(cls) for layer in layers(self._env) for cls in type(layer).__mro__}
        return [wrapper in names for _ in indices]

    def reset_infos(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        return [self._reset_infos[index] for index in indices]

    def _start_episodes(self, indices: list[int], seeds: Mapping[int, int]) -> None:
        """Reset some copies. One that has no entry in `seeds` goes on with its generator."""
        for index in indices:
            if index in seeds:
                self._generators[index] = np.random.default_rng(seeds[index])
        self.task.reset(indices, self._generators)
        info = self.task.position_info()
        for index in indices:
            self._truncated_at[index] = self._steps + self._limit
            self._sums[index] = 0.0
            self._reset_infos[index] = _info_of(info, index)

    def _set_running(self, indices: list[int], is_running: bool) -> None:
        self._is_running[indices] = is_running
        self.task.running = None if self._is_running.all() else np.flatnonzero(self._is_running)

    def _add_to_sums(self, info: Info) -> None:
        for column, key in enumerate(self._sum_keys):
            if key in info and info[key].ndim == 1:
                self._sums[:, column] += info[key]
            else:
                info_term(_info_of(info, 0), key)  # a key that is absent adds 0; any other raises

    def _extras(self, info: Info, index: int) -> tuple[Any, ...]:
        if not (self._info_keys or self._sum_keys):
            return ()
        last = _info_of(info, index)
        return *map(last.get, self._info_keys), *self._sums[index].round(6).tolist()


def _info_of(info: Info, index: int) -> dict[str, Any]:
    """Return one copy's `info`, with no view of an array that the next step overwrites."""
    return {
        key: rows[index] if rows.ndim == 1 else rows[index].copy() for key, rows in info.items()
    }
