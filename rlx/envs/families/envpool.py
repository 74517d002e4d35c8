"""EnvPool's simulators, which step many copies on their own threads."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from rlx.config.environments import EnvPoolConfig
from rlx.config.secrets import revealed
from rlx.envs.batched.simulator import Simulator, as_simulator
from rlx.envs.families import batched
from rlx.envs.vector.base import Renderer, VectorEnv, map_nested, set_rows
from rlx.envs.vector.first_copy import FirstCopy
from rlx.envs.vector.gym import GymRenderer
from rlx.envs.wrappers import GymEnv
from rlx.errors import InputError, suggest

# rlx sets the first three. The others would step only some copies, or change what is scored.
_REFUSED_KWARGS = {
    "num_envs": "n_envs",
    "num_threads": "hardware.workers",
    "seed": "seed",
    "batch_size": None,
    "episodic_life": None,
    "reward_clip": None,
}


def make_vector_env(config: EnvPoolConfig, seeds: Sequence[int], threads: int) -> VectorEnv:
    """Build a pool with a copy for each seed."""
    return batched.make_vector_env(
        config, lambda: _simulator(config, len(seeds), threads), seeds[0]
    )


def make_renderer(config: EnvPoolConfig, seed: int) -> Renderer:
    """Build a pool of one copy that draws frames."""
    return GymRenderer(lambda render_mode: make_raw_env(config, render_mode), seed)


def make_raw_env(config: EnvPoolConfig, render_mode: str | None = None) -> GymEnv:
    """Build a pool of one copy, as a single environment."""
    return FirstCopy(_simulator(config, 1, 1, render_mode))


def _simulator(
    config: EnvPoolConfig, count: int, threads: int, render_mode: str | None = None
) -> Simulator:
    kwargs = revealed(config.kwargs, "env.kwargs")
    for key in filter(kwargs.get, _REFUSED_KWARGS):
        remedy = f"Use {own}." if (own := _REFUSED_KWARGS[key]) else "Leave it out."
        raise InputError(
            f"env.kwargs.{key} would keep rlx from counting or scoring right. {remedy}"
        )
    kwargs |= {"num_envs": count, "num_threads": threads}
    if config.max_episode_steps:
        kwargs["max_episode_steps"] = config.max_episode_steps
    if render_mode:
        kwargs["render_mode"] = render_mode
    return as_simulator(_Pool(config.id, kwargs), count, config.info_keys, config.info_sums)


class _Pool(gym.vector.VectorEnv[Any, Any, Any]):
    """An EnvPool that takes a seed at a reset, and whose caller resets the copies that end."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.DISABLED}  # noqa: RUF012

    def __init__(self, task: str, kwargs: dict[str, Any]) -> None:
        self._task, self._kwargs = task, kwargs
        self._pool = self._make(seed=0)
        self.num_envs = kwargs["num_envs"]
        self._observations: Any = None
        self.single_observation_space = self._pool.observation_space
        self.single_action_space = self._pool.action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if options:
            indices = np.flatnonzero(options["reset_mask"]).astype(np.int32)
            first, info = self._pool.reset(indices)
            self._observations = map_nested(np.array, self._observations)
            set_rows(self._observations, info["env_id"], first)
            return self._observations, {}
        if seed is not None:
            # EnvPool takes a seed only when it is built.
            self._pool.close()
            self._pool = self._make(seed)
        self._observations, info = self._pool.reset()
        return self._observations, info

    def step(self, actions: Any) -> Any:
        self._observations, *rest = self._pool.step(actions)
        return self._observations, *rest

    def render(self) -> Any:
        return self._pool.render()

    def close_extras(self, **_: Any) -> None:
        self._pool.close()

    def _make(self, seed: int) -> Any:
        try:
            import envpool
        except ModuleNotFoundError:
            raise InputError(
                "env=envpool needs another package: pip install 'rlx[envpool]'"
            ) from None
        if self._task not in (tasks := envpool.list_all_envs()):
            hint = suggest(self._task, tasks) or " envpool.list_all_envs() lists them."
            raise InputError(f"env.id={self._task} is not one of EnvPool's tasks.{hint}")
        try:
            # Copy `i` gets the seed plus `i`, which has to fit in 31 bits.
            seed %= 2**31 - self._kwargs["num_envs"]
            return envpool.make_gymnasium(self._task, seed=seed, **self._kwargs)
        except TypeError as error:
            raise InputError(f"env.kwargs do not fit {self._task}: {error}") from None
