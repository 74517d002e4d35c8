"""Minibatches from SB3's replay buffers, drawn by `c/replay.c`.

SB3's `sample` makes about 30 NumPy calls, and 70 with n-step returns and a normaliser. That takes
half as long as a small network's update.
"""

import math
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

        # The observations, and then the next observations.
        self._both = np.empty((2, batch_size, *observations.shape[2:]), observations.dtype)
        self._batch = batch = Minibatch(
            observations=self._both[0],
            actions=np.empty((batch_size, *actions.shape[2:]), actions.dtype),
            next_observations=self._both[1],
            rewards=np.empty((batch_size, 1), np.float32),
            discounts=np.empty((batch_size, 1), np.float32),
        )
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
            "batch": _transitions(self._both[0], self._both[1], batch.actions, batch.rewards),
            "discounts": floats(batch.discounts),
            "steps": self._steps,
        }
        self._pointer = ffi.new("ReplaySampler *", fields)

    @staticmethod
    def supports(buffer: ReplayBuffer) -> bool:
        """Return whether the arrays are laid out as SB3 makes them. A callback may replace them."""
        if not is_plain(buffer) or buffer.buffer_size >= 2**32:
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
        buffer, n_steps, size = self._buffer, 1, self._buffer.size()
        if not 0 < size <= len(self._arrays[0]):
            raise ValueError(f"Cannot sample from a replay buffer whose size is {size}.")
        if type(buffer) is NStepReplayBuffer:
            n_steps, gamma = buffer.n_steps, buffer.gamma
        reward_std, max_reward = 1.0, math.inf
        if normalizer is not None and normalizer.norm_reward:
            reward_std = math.sqrt(normalizer.ret_rms.var + normalizer.epsilon)
            max_reward = normalizer.clip_reward
        generator = get_bit_generator()
        with generator.lock:
            self._library.replay_sample(
                self._pointer,
                generator.cffi.bit_generator,
                size,
                buffer.pos,
                n_steps,
                gamma,
                reward_std,
                max_reward,
            )
        if normalizer is None or not normalizer.norm_obs:
            return self._batch
        both = self._normalized_observations(normalizer)
        return Minibatch(both[0], self._batch.actions, both[1], *self._batch[3:])

    def _normalized_observations(self, normalizer: Any) -> np.ndarray:
        both, moments = self._both, normalizer.obs_rms
        is_float = both.dtype == np.float32 or both.dtype == np.float64
        has_usual_moments = moments.mean.shape == moments.var.shape == both.shape[2:]
        if not (is_float and has_usual_moments):
            return normalizer.normalize_obs(both)
        normalized = np.empty(both.shape, np.float32)
        self._library.normalize_observations(
            ffi.from_buffer(both),
            both.itemsize == 8,
            2 * self._batch_size,
            moments.mean.size,
            _doubles(moments.mean),
            _doubles(np.sqrt(moments.var + normalizer.epsilon)),
            normalizer.clip_obs,
            floats(normalized),
        )
        return normalized


def _transitions(
    observations: np.ndarray,
    next_observations: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
) -> list[Pointer]:
    return [*map(ffi.from_buffer, (observations, next_observations, actions)), floats(rewards)]


def _doubles(array: np.ndarray) -> Pointer:
    return ffi.from_buffer("double[]", np.ascontiguousarray(array, np.float64))
