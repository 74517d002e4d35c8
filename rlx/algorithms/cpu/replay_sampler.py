"""Minibatches from SB3's replay buffers, drawn by `c/replay.c`.

SB3's `sample` makes dozens of NumPy and torch calls, which a small network's update would notice.
"""

import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.random.mtrand import get_bit_generator
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize

from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.extractors import Observations
from rlx.algorithms.cpu.networks.kernels import Pointer, ffi, floats

_arrays_of = operator.attrgetter(
    "observations", "next_observations", "actions", "rewards", "dones", "timeouts"
)


class Minibatch(NamedTuple):
    """Transitions from the replay buffer. `rewards` and `discounts` have one column."""

    observations: Observations
    actions: np.ndarray
    next_observations: Observations
    rewards: np.ndarray
    discounts: np.ndarray  # the weight of the next state's value: 0 where the episode terminated


def is_plain(buffer: ReplayBuffer) -> bool:
    """Return whether a buffer is SB3's own, with one array for each part of a transition."""
    return type(buffer) in (ReplayBuffer, NStepReplayBuffer) and not buffer.optimize_memory_usage


class ReplaySampler:
    """Draws the transitions that a plain buffer's `sample` would. A batch overwrites the last."""

    def __init__(self, buffer: ReplayBuffer, batch_size: int) -> None:
        """`supports(buffer)` must be true."""
        self._buffer: Any = buffer
        self._batch_size, self._library = batch_size, kernels.library()
        self._arrays = _arrays_of(buffer)
        observations, next_observations, actions, rewards, dones, timeouts = self._arrays

        n_steps = buffer.n_steps if type(buffer) is NStepReplayBuffer else 1
        # The observations, and then the next observations.
        self._both = np.empty((2 * batch_size, *observations.shape[2:]), observations.dtype)
        self._batch = batch = Minibatch(
            observations=self._both[:batch_size],
            actions=np.empty((batch_size, *actions.shape[2:]), actions.dtype),
            next_observations=self._both[batch_size:],
            rewards=np.empty((batch_size, n_steps), np.float32),
            discounts=np.empty((batch_size, 1), np.float32),
        )
        self._reward_weights = np.empty_like(batch.rewards)
        self._steps = ffi.new("int64_t[]", batch_size)
        fields = {
            "stored": _transitions(observations, next_observations, actions, rewards),
            "dones": floats(dones),
            "timeouts": floats(timeouts),
            "buffer_size": buffer.buffer_size,
            "n_envs": buffer.n_envs,
            "observation_bytes": observations[0, :1].nbytes,
            "action_bytes": actions[0, :1].nbytes,
            "batch_size": batch_size,
            "n_steps": n_steps,
            "batch": _transitions(
                batch.observations, batch.next_observations, batch.actions, batch.rewards
            ),
            "reward_weights": floats(self._reward_weights),
            "discounts": floats(batch.discounts),
            "steps": self._steps,
        }
        self._pointer = ffi.new("ReplaySampler *", fields)

    @staticmethod
    def supports(buffer: ReplayBuffer) -> bool:
        """Return whether the arrays are laid out as SB3 makes them. A callback may replace them."""
        if not is_plain(buffer) or buffer.buffer_size >= 2**32 or getattr(buffer, "n_steps", 1) < 1:
            return False
        observations, next_observations, _, *numbers = arrays = _arrays_of(buffer)
        shape = buffer.buffer_size, buffer.n_envs
        return (
            all(type(array) is np.ndarray and array.flags.c_contiguous for array in arrays)
            and all(array.shape[:2] == shape and not array.dtype.hasobject for array in arrays)
            and all(array.shape == shape and array.dtype == np.float32 for array in numbers)
            and observations.shape == next_observations.shape
            and observations.dtype == next_observations.dtype
        )

    def is_for(self, buffer: ReplayBuffer, batch_size: int) -> bool:
        """Return whether this still points at the arrays of `buffer`, and has that batch size."""
        is_same = buffer is self._buffer and batch_size == self._batch_size
        return is_same and all(map(operator.is_, _arrays_of(buffer), self._arrays))

    def sample(self, gamma: float, normalizer: VecNormalize | None) -> Minibatch:
        """Draw a minibatch from NumPy's global generator."""
        buffer, size = self._buffer, self._buffer.size()
        if not 0 < size <= len(self._arrays[0]):
            raise ValueError(f"Cannot sample from a replay buffer whose size is {size}.")
        if type(buffer) is NStepReplayBuffer:
            gamma = buffer.gamma
        generator = get_bit_generator()
        with generator.lock:
            bit_generator = generator.cffi.bit_generator
            self._library.replay_sample(self._pointer, bit_generator, size, buffer.pos, gamma)

        observations, actions, next_observations, rewards, discounts = self._batch
        if normalizer is not None:
            both: Observations = normalizer.normalize_obs(self._both)
            observations, next_observations = both[: len(actions)], both[len(actions) :]
            rewards = normalizer.normalize_reward(rewards)
        if rewards.shape[1] > 1:
            rewards = np.vecdot(rewards, self._reward_weights)[:, None]
        return Minibatch(observations, actions, next_observations, rewards, discounts)


def _transitions(
    observations: np.ndarray,
    next_observations: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
) -> list[Pointer]:
    return [*map(ffi.from_buffer, (observations, next_observations, actions)), floats(rewards)]
