"""A replay buffer for stacked frames that stores each frame once, not eight times."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from rlx.algorithms.buffers.pinned import PinnedReplayBuffer


class FrameBuffer(PinnedReplayBuffer):
    """Samples what `ReplayBuffer` would, except for the observation after a terminal step,
    whose value is never used.

    Each observation must be the one before with a new frame appended, or else start an episode
    with its older frames blank.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Box,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        **options: Any,
    ) -> None:
        # SB3 stores all but the observations.
        nothing = spaces.Box(0, 255, (0,), np.uint8)
        super().__init__(buffer_size, nothing, action_space, device, n_envs, **options)
        del self.observations, self.next_observations
        self.observation_space, self.obs_shape = observation_space, observation_space.shape
        self.stack_size, *frame_shape = observation_space.shape
        # The oldest transition reaches back by all of its stack, the newest one frame ahead.
        rows = self.buffer_size + self.stack_size
        self.frames = np.zeros((rows, n_envs, *frame_shape), np.uint8)
        self.blanks = np.zeros((rows, n_envs), np.uint8)
        self.added = 0
        # By step and environment, where an episode was cut short: the rare next observations
        # that are needed and are not the observation of the next step.
        self.loose_ends: dict[tuple[int, int], np.ndarray] = {}

    def add(
        self,
        obs: np.ndarray,
        next_obs: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if self.added:
            self._keep_loose_ends(obs)
        self._store(self.added, obs)
        self._store(self.added + 1, next_obs)
        self.actions[self.pos] = action.reshape(self.n_envs, self.action_dim)
        self.rewards[self.pos] = reward
        self.dones[self.pos] = done
        if self.handle_timeout_termination:
            self.timeouts[self.pos] = [info.get("TimeLimit.truncated", False) for info in infos]
        for env in range(self.n_envs):
            self.loose_ends.pop((self.added - self.buffer_size, env), None)
        self.added += 1
        self.pos = self.added % self.buffer_size
        self.full = self.added >= self.buffer_size

    def reset(self) -> None:
        super().reset()
        self.added = 0
        self.loose_ends.clear()

    def _keep_loose_ends(self, obs: np.ndarray) -> None:
        expected = self._stacks(np.full(self.n_envs, self.added), np.arange(self.n_envs))
        broken = (expected != obs).reshape(self.n_envs, -1).any(axis=1)
        terminal = self.dones[self.pos - 1] > self.timeouts[self.pos - 1]
        for env in np.flatnonzero(broken & ~terminal).tolist():
            self.loose_ends[self.added - 1, env] = expected[env].copy()

    def _store(self, step: int, stacks: np.ndarray) -> None:
        row = step % len(self.frames)
        self.frames[row] = stacks[:, -1]
        lit = stacks.reshape(self.n_envs, self.stack_size, -1).max(axis=2) > 0
        self.blanks[row] = (lit.cumsum(axis=1) == 0).sum(axis=1)

    def _stacks(self, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        places = np.arange(self.stack_size)
        rows = (steps[:, None] + places - (self.stack_size - 1)) % len(self.frames)
        stacks = self.frames[rows, envs[:, None]]
        stacks[places < self.blanks[rows[:, -1], envs][:, None]] = 0
        return stacks

    def _get_samples(
        self, batch_inds: np.ndarray, env: VecNormalize | None = None
    ) -> ReplayBufferSamples:
        envs = np.random.randint(0, high=self.n_envs, size=len(batch_inds))
        steps = self.added - 1 - (self.pos - 1 - batch_inds) % self.buffer_size
        next_stacks = self._stacks(steps + 1, envs)
        for index, key in enumerate(zip(steps.tolist(), envs.tolist(), strict=True)):
            if key in self.loose_ends:
                next_stacks[index] = self.loose_ends[key]
        terminal = self.dones[batch_inds, envs] * (1 - self.timeouts[batch_inds, envs])
        data = (
            self._stacks(steps, envs),
            self.actions[batch_inds, envs],
            next_stacks,
            terminal[:, None],
            self._normalize_reward(self.rewards[batch_inds, envs][:, None], env),
        )
        return ReplayBufferSamples(*(self.to_torch(array, copy=False) for array in data))
