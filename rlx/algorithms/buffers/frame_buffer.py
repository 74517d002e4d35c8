"""A replay buffer for stacked frames that stores each frame once, not eight times."""

import logging
import zlib
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from rlx.algorithms.buffers.pinned import PinnedReplayBuffer

_ROWS_AT_ONCE = 256

log = logging.getLogger(__name__)


class FrameBuffer(PinnedReplayBuffer):
    """Samples what `ReplayBuffer` would, except for the observation after a terminal step,
    whose value is never used.

    Each observation must be the one before with a new frame appended, or else start an episode
    with its older frames blank. After `keep_everything`, neither limit holds.
    """

    # By step and environment, the last observation of each episode, compressed.
    last_observations: dict[tuple[int, int], bytes] | None = None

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

    def keep_everything(self) -> None:
        """Be a `ReplayBuffer` to users' code, and turn into one if frames no longer suffice."""
        self.last_observations = {}

    def __getattr__(self, name: str) -> Any:
        if name not in ("observations", "next_observations") or self.last_observations is None:
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        self.become_replay_buffer()
        return vars(self)[name]

    def become_replay_buffer(self) -> None:
        """Turn into SB3's own buffer, with the same transitions."""
        log.info(
            "The replay buffer now holds whole observations, for a callback: 8 times the memory."
        )
        shape = (self.buffer_size, self.n_envs, *(self.observation_space.shape or ()))
        observations, next_observations = np.zeros(shape, np.uint8), np.zeros(shape, np.uint8)
        for first in range(0, self.size(), _ROWS_AT_ONCE):
            grid = np.mgrid[first : min(first + _ROWS_AT_ONCE, self.size()), : self.n_envs]
            rows, envs = grid.reshape(2, -1)
            observations[rows, envs], next_observations[rows, envs] = self._transitions(rows, envs)
        for name in "frames", "blanks", "added", "stack_size", "loose_ends", "last_observations":
            vars(self).pop(name, None)
        self.observations, self.next_observations = observations, next_observations
        self.__class__ = PinnedReplayBuffer if self.device.type == "cuda" else ReplayBuffer  # type: ignore[assignment]

    def add(
        self,
        obs: np.ndarray,
        next_obs: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if self.last_observations is not None:
            if not self._can_hold(obs, next_obs, done):
                self.become_replay_buffer()
                ReplayBuffer.add(self, obs, next_obs, action, reward, done, infos)
                return
            for env in range(self.n_envs):
                self.last_observations.pop((self.added - self.buffer_size, env), None)
                if done[env]:
                    self.last_observations[self.added, env] = zlib.compress(
                        next_obs[env].tobytes(), 1
                    )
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
        if self.last_observations is not None:
            self.become_replay_buffer()
            ReplayBuffer.reset(self)
            return
        super().reset()
        self.added = 0
        self.loose_ends.clear()

    def _can_hold(self, obs: np.ndarray, next_obs: np.ndarray, done: np.ndarray) -> bool:
        """Whether a transition's frames overlap as they do unless users' code has edited them."""
        if self.pos != self.added % self.buffer_size or obs.dtype != np.uint8:
            return False
        expected = self._stacks(np.full(self.n_envs, self.added), np.arange(self.n_envs))
        return all(
            (done[env] or np.array_equal(next_obs[env, :-1], obs[env, 1:]))
            and (np.array_equal(obs[env], expected[env]) or not obs[env, :-1].any())
            for env in range(self.n_envs)
        )

    def _transitions(self, rows: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The observations and next observations at some places of the buffer."""
        steps = self.added - 1 - (self.pos - 1 - rows) % self.buffer_size
        next_stacks = self._stacks(steps + 1, envs)
        for index, key in enumerate(zip(steps.tolist(), envs.tolist(), strict=True)):
            if self.last_observations and key in self.last_observations:
                packed = self.last_observations[key]
                next_stacks[index].flat = np.frombuffer(zlib.decompress(packed), np.uint8)
            elif key in self.loose_ends:
                next_stacks[index] = self.loose_ends[key]
        return self._stacks(steps, envs), next_stacks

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
        stacks, next_stacks = self._transitions(batch_inds, envs)
        terminal = self.dones[batch_inds, envs] * (1 - self.timeouts[batch_inds, envs])
        data = (
            stacks,
            self.actions[batch_inds, envs],
            next_stacks,
            terminal[:, None],
            self._normalize_reward(self.rewards[batch_inds, envs][:, None], env),
        )
        return ReplayBufferSamples(*(self.to_torch(array, copy=False) for array in data))
