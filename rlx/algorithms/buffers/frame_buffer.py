"""A replay buffer for stacked frames that stores each frame once, where SB3 stores it 8 times."""

import logging
import zlib
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from rlx.agents.prioritized_replay import PrioritizedReplayBuffer
from rlx.algorithms.host_memory import PinnedReplayBuffer

_ROWS_PER_CHUNK = 256
# The attributes that exist only while frames are stored. Checkpoints hold them under these names.
_FRAME_STATE = ("frames", "blanks", "added", "stack_size", "loose_ends", "last_observations")

log = logging.getLogger(__name__)


class FrameBuffer(PinnedReplayBuffer):
    """Samples what SB3's `ReplayBuffer` would, with two limits.

    1. The next observation of a terminal step is wrong. No update uses it.
    2. Each observation must be the previous one with a new frame appended, or must start an
       episode with its older frames blank.

    A callback could see the first and break the second, so `prepare_for_callbacks` lifts both. The
    buffer then switches to SB3's own storage as soon as frames no longer suffice.
    """

    # With callbacks: the last observation of each episode, compressed, by (step, environment).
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
        # SB3 allocates everything except the observations.
        empty_space = spaces.Box(0, 255, (0,), np.uint8)
        super().__init__(buffer_size, empty_space, action_space, device, n_envs, **options)
        del self.observations, self.next_observations
        self.observation_space, self.obs_shape = observation_space, observation_space.shape
        self.stack_size, *frame_shape = observation_space.shape
        # The oldest transition needs its whole stack, and the newest needs the frame after it.
        n_rows = self.buffer_size + self.stack_size
        # For each observation: its newest frame, and how many of its oldest frames are blank.
        self.frames = np.zeros((n_rows, n_envs, *frame_shape), np.uint8)
        self.blanks = np.zeros((n_rows, n_envs), np.uint8)
        self.added = 0  # the number of steps added so far
        # The next observation of each truncated episode's last step, by (step, environment). It
        # is needed for bootstrapping, and is not the observation of the following step.
        self.loose_ends: dict[tuple[int, int], np.ndarray] = {}

    @property
    def stores_frames(self) -> bool:
        """False once the buffer has switched to whole observations."""
        return "frames" in vars(self)

    def prepare_for_callbacks(self) -> None:
        """Keep enough to look like a `ReplayBuffer` to callbacks, whatever they read or edit."""
        self.last_observations = {}

    def __getattr__(self, name: str) -> np.ndarray:
        """Switch to whole observations when a callback asks for SB3's arrays of them."""
        if name not in ("observations", "next_observations") or self.last_observations is None:
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
        self.store_whole_observations()
        return vars(self)[name]

    def store_whole_observations(self) -> None:
        """Switch to SB3's own storage for good, and keep the transitions."""
        log.info(
            "The replay buffer now holds whole observations, for a callback: 8 times the memory."
        )
        shape = (self.buffer_size, self.n_envs, *(self.observation_space.shape or ()))
        observations, next_observations = np.zeros(shape, np.uint8), np.zeros(shape, np.uint8)
        for start in range(0, self.size(), _ROWS_PER_CHUNK):
            end = min(start + _ROWS_PER_CHUNK, self.size())
            rows, envs = np.mgrid[start:end, : self.n_envs].reshape(2, -1)
            observations[rows, envs], next_observations[rows, envs] = self._read(rows, envs)
        for name in _FRAME_STATE:
            vars(self).pop(name, None)
        self.observations, self.next_observations = observations, next_observations

    def add(
        self,
        obs: np.ndarray,
        next_obs: np.ndarray,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if self.last_observations is not None and not self._frames_overlap(obs, next_obs, done):
            self.store_whole_observations()
        if not self.stores_frames:
            super().add(obs, next_obs, action, reward, done, infos)
            return

        if self.added:
            self._keep_loose_ends(obs)
        self._write_frames(self.added, obs)
        self._write_frames(self.added + 1, next_obs)
        self.actions[self.pos] = action.reshape(self.n_envs, self.action_dim)
        self.rewards[self.pos] = reward
        self.dones[self.pos] = done
        if self.handle_timeout_termination:
            self.timeouts[self.pos] = [info.get("TimeLimit.truncated", False) for info in infos]
        overwritten_step = self.added - self.buffer_size
        for env in range(self.n_envs):
            self.loose_ends.pop((overwritten_step, env), None)
            if self.last_observations is not None:
                self.last_observations.pop((overwritten_step, env), None)
                if done[env]:
                    compressed = zlib.compress(next_obs[env].tobytes(), level=1)
                    self.last_observations[self.added, env] = compressed
        self.added += 1
        self.pos = self.added % self.buffer_size
        self.full = self.added >= self.buffer_size

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        if not self.stores_frames:
            return super().sample(batch_size, env)
        return self.sample_rows(np.random.randint(0, self.size(), size=batch_size), env)

    def sample_rows(self, rows: np.ndarray, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """Return a transition from each of `rows`, of a random environment, as SB3 does."""
        envs = np.random.randint(0, high=self.n_envs, size=len(rows))
        observations, next_observations = self._read(rows, envs)
        is_terminal = self.dones[rows, envs] * (1 - self.timeouts[rows, envs])
        rewards = self.rewards[rows, envs][:, None]
        if env is not None:
            rewards = env.normalize_reward(rewards).astype(np.float32)
        actions = self.actions[rows, envs]
        arrays = observations, actions, next_observations, is_terminal[:, None], rewards
        return ReplayBufferSamples(*(self.to_torch(array, copy=False) for array in arrays))

    def reset(self) -> None:
        if self.last_observations is not None:
            self.store_whole_observations()
        super().reset()
        if self.stores_frames:
            self.added = 0
            self.loose_ends.clear()

    def _frames_overlap(self, obs: np.ndarray, next_obs: np.ndarray, done: np.ndarray) -> bool:
        """Return whether a transition continues the stored frames. An edited one may not."""
        if self.pos != self.added % self.buffer_size or obs.dtype != np.uint8:
            return False
        expected = self._latest_stacks()
        return all(
            (done[env] or np.array_equal(next_obs[env, :-1], obs[env, 1:]))
            and (np.array_equal(obs[env], expected[env]) or not obs[env, :-1].any())
            for env in range(self.n_envs)
        )

    def _read(self, rows: np.ndarray, envs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the observations and next observations at pairs of a row and an environment."""
        return self._stacks(self._steps_in(rows), envs), self._read_next(rows, envs)

    def _steps_in(self, rows: np.ndarray) -> np.ndarray:
        return self.added - 1 - (self.pos - 1 - rows) % self.buffer_size

    def _read_next(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        steps = self._steps_in(rows)
        next_stacks = self._stacks(steps + 1, envs)
        for index, key in enumerate(zip(steps.tolist(), envs.tolist(), strict=True)):
            if self.last_observations and key in self.last_observations:
                compressed = self.last_observations[key]
                next_stacks[index].flat = np.frombuffer(zlib.decompress(compressed), np.uint8)
            elif key in self.loose_ends:
                next_stacks[index] = self.loose_ends[key]
        return next_stacks

    def _keep_loose_ends(self, obs: np.ndarray) -> None:
        """Keep a truncated episode's last observation, before the next episode's replaces it."""
        previous = self._latest_stacks()
        differs = (previous != obs).reshape(self.n_envs, -1).any(axis=1)
        is_terminal = self.dones[self.pos - 1] > self.timeouts[self.pos - 1]
        for env in np.flatnonzero(differs & ~is_terminal).tolist():
            self.loose_ends[self.added - 1, env] = previous[env].copy()

    def _write_frames(self, step: int, stacks: np.ndarray) -> None:
        row = step % len(self.frames)
        self.frames[row] = stacks[:, -1]
        has_content = stacks.reshape(self.n_envs, self.stack_size, -1).max(axis=2) > 0
        self.blanks[row] = (has_content.cumsum(axis=1) == 0).sum(axis=1)

    def _latest_stacks(self) -> np.ndarray:
        """Return each environment's next observation from the last `add`."""
        return self._stacks(np.full(self.n_envs, self.added), np.arange(self.n_envs))

    def _stacks(self, steps: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """Rebuild the observations at pairs of a step and an environment."""
        positions = np.arange(self.stack_size)
        rows = (steps[:, None] + positions - (self.stack_size - 1)) % len(self.frames)
        stacks = self.frames[rows, envs[:, None]]
        stacks[positions < self.blanks[rows[:, -1], envs][:, None]] = 0
        return stacks


class PrioritizedFrameBuffer(PrioritizedReplayBuffer, FrameBuffer):
    """Prioritised replay that stores each frame once."""

    def observations_at(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        if not self.stores_frames:
            return super().observations_at(rows, envs)
        return self._stacks(self._steps_in(rows), envs)

    def next_observations_at(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        if not self.stores_frames:
            return super().next_observations_at(rows, envs)
        return self._read_next(rows, envs)
