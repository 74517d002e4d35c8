"""Prioritised replay (Schaul et al., 2016, arXiv 1511.05952), with n-step returns.

A transition is drawn with a probability in proportion to its priority, `error ** alpha`. Its loss
is then weighted by `probability ** -beta`, which undoes the bias of those draws once beta is 1.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

# Keeps a transition whose error is 0 from never being drawn again.
_MIN_ERROR = 1e-6


class Priorities:
    """A number for each index, from which indices are drawn in proportion.

    The numbers lie in blocks, whose sums are kept. A draw picks a block, and then an index in it.
    That takes a few NumPy calls for a whole batch, and a binary tree some for each level.
    """

    _BLOCK = 64

    def __init__(self, capacity: int) -> None:
        n_blocks = -(-capacity // self._BLOCK)
        self.values = np.zeros(n_blocks * self._BLOCK, np.float32)
        self.highest = 1.0  # of all that were ever set
        self._sums = np.zeros(n_blocks)

    def set(self, indices: np.ndarray, values: np.ndarray | float) -> None:
        """Give the indices new priorities."""
        self.values[indices] = values
        self.highest = max(self.highest, float(np.max(values)))
        blocks = indices // self._BLOCK
        self._sums[blocks] = self._blocks(blocks).sum(axis=1, dtype=float)

    def draw(self, count: int, size: int) -> np.ndarray:
        """Draw indices below `size`: one from each of `count` equal parts of the total priority."""
        sums = self._sums[: -(-size // self._BLOCK)]
        ends = sums.cumsum()
        points = (np.arange(count) + np.random.random_sample(count)) * (ends[-1] / count)
        blocks = np.minimum(ends.searchsorted(points, side="right"), len(ends) - 1)
        points -= ends[blocks] - sums[blocks]
        offsets = (self._blocks(blocks).cumsum(axis=1, dtype=float) <= points[:, None]).sum(axis=1)
        # Rounding can put a point just past the end.
        return np.minimum(blocks * self._BLOCK + offsets, size - 1)

    def _blocks(self, blocks: np.ndarray) -> np.ndarray:
        return self.values.reshape(-1, self._BLOCK)[blocks]


class PrioritizedBatch(NamedTuple):
    """Transitions of up to n steps each, as arrays or as tensors."""

    observations: Any
    actions: Any  # This and the last three have one column.
    next_observations: Any
    rewards: Any  # the discounted sum over the steps
    discounts: Any  # the weight of the next observation's value: 0 where the episode terminated
    weights: Any  # of the losses; the largest is 1


class PrioritizedReplayBuffer(ReplayBuffer):
    """A replay buffer with a priority for each transition. `sample` still draws uniformly.

    :param alpha: How much the errors count. With 0, all transitions are equally likely.
    :param beta: How much of the bias the weights undo at the start. It rises to 1 by the end.
    """

    append_only = True  # It never rewrites an old row, so checkpoints save only the new ones.

    def __init__(self, *arguments: Any, alpha: float = 0.5, beta: float = 0.4, **options: Any):
        if not (0 <= alpha <= 1 and 0 <= beta <= 1):
            raise ValueError(f"alpha and beta must be from 0 to 1, and are {alpha} and {beta}.")
        super().__init__(*arguments, **options)
        self.alpha, self.beta = alpha, beta
        # The index of a transition is row * n_envs + environment.
        self.priorities = Priorities(self.buffer_size * self.n_envs)

    def add(self, *transition: Any, **keywords: Any) -> None:
        # The highest priority makes sure that a new transition is soon learnt from.
        indices = self.pos * self.n_envs + np.arange(self.n_envs)
        self.priorities.set(indices, self.priorities.highest)
        super().add(*transition, **keywords)

    def reset(self) -> None:
        super().reset()
        self.priorities = Priorities(self.buffer_size * self.n_envs)

    def sample_by_priority(
        self, batch_size: int, model: OffPolicyAlgorithm
    ) -> tuple[np.ndarray, PrioritizedBatch]:
        """Draw a batch with the model's `n_steps` and `gamma`. Return its indices, and arrays."""
        indices = self.priorities.draw(batch_size, self.size() * self.n_envs)
        priorities = self.priorities.values[indices]
        beta = 1 - (1 - self.beta) * max(model._current_progress_remaining, 0.0)
        weights = (priorities.min() / priorities) ** beta
        rows, envs = np.divmod(indices, self.n_envs)
        normalizer = model.get_vec_normalize_env()
        rewards, discounts, last_rows = self.n_step_returns(
            rows, envs, model.n_steps, model.gamma, normalizer
        )
        return indices, PrioritizedBatch(
            self._normalize_obs(self.observations_at(rows, envs), normalizer),
            self.actions[rows, envs],
            self._normalize_obs(self.next_observations_at(last_rows, envs), normalizer),
            *(column[:, None].astype(np.float32) for column in (rewards, discounts, weights)),
        )

    def update_priorities(self, indices: np.ndarray, errors: np.ndarray) -> None:
        """Set the priorities of the transitions that were just learnt from."""
        # A run that has diverged is caught by its weights, so its draws only have to stay valid.
        errors = np.where(np.isfinite(errors), np.abs(errors), 1.0)
        self.priorities.set(indices, (errors + _MIN_ERROR) ** self.alpha)

    def n_step_returns(
        self,
        rows: np.ndarray,
        envs: np.ndarray,
        n_steps: int,
        gamma: float,
        normalizer: VecNormalize | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the discounted rewards from each step on, the discount after, and the last row.

        A sum ends early with its episode, or with the newest step in the buffer.
        """
        steps = np.arange(n_steps)
        window = (rows[:, None] + steps) % self.buffer_size
        is_newest = window == (self.pos - 1) % self.buffer_size
        is_end = is_newest | (self.dones[window, envs[:, None]] != 0)
        is_end[:, -1] = True
        lengths = is_end.argmax(axis=1) + 1
        rewards = self._normalize_reward(self.rewards[window, envs[:, None]], normalizer)
        returns = np.where(steps < lengths[:, None], rewards, 0) @ gamma**steps
        last_rows = (rows + lengths - 1) % self.buffer_size
        # A step that is done because of a time limit is not terminal.
        is_terminal = self.dones[last_rows, envs] * (1 - self.timeouts[last_rows, envs])
        return returns, gamma**lengths * (1 - is_terminal), last_rows

    def observations_at(self, rows: np.ndarray, envs: np.ndarray) -> Any:
        """Return the observations at pairs of a row and an environment."""
        return _map_parts(lambda array: array[rows, envs], self.observations)

    def next_observations_at(self, rows: np.ndarray, envs: np.ndarray) -> Any:
        """Return the observations that followed those of `observations_at`."""
        return _map_parts(lambda array: array[rows, envs], self.next_observations)


class PrioritizedDictReplayBuffer(PrioritizedReplayBuffer, DictReplayBuffer):
    """The same buffer for Dict observations."""


def prioritized_buffer_class(observation_space: Space[Any]) -> type[PrioritizedReplayBuffer]:
    """Return the class that can store these observations."""
    is_dict = isinstance(observation_space, spaces.Dict)
    return PrioritizedDictReplayBuffer if is_dict else PrioritizedReplayBuffer


@contextlib.contextmanager
def allowing_n_steps() -> Iterator[None]:
    """Hide SB3's warning that a buffer of another class ignores `n_steps`. This one does not."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored .*`Prioritized")
        yield


def train_by_priority(
    model: Any,
    losses_and_errors: Callable[[PrioritizedBatch], tuple[Tensor, Tensor]],
    gradient_steps: int,
    batch_size: int,
) -> None:
    """Take the gradient steps of a Q-learning algorithm, as DQN's `train` does without priorities.

    `losses_and_errors` returns each transition's loss, and the error that sets its next priority.
    """
    buffer, policy = model.replay_buffer, model.policy
    assert isinstance(buffer, PrioritizedReplayBuffer)
    policy.set_training_mode(True)
    model._update_learning_rate(policy.optimizer)
    mean_losses = []
    for _ in range(gradient_steps):
        indices, arrays = buffer.sample_by_priority(batch_size, model)
        batch = PrioritizedBatch(*(_map_parts(buffer.to_torch, field) for field in arrays))
        losses, errors = losses_and_errors(batch)
        policy.optimizer.zero_grad()
        (batch.weights.ravel() * losses).mean().backward()
        if model.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(policy.parameters(), model.max_grad_norm)
        policy.optimizer.step()
        buffer.update_priorities(indices, errors.detach().cpu().numpy())
        mean_losses.append(losses.mean().item())
        model._n_updates += 1
    model.logger.record("train/n_updates", model._n_updates, exclude="tensorboard")
    model.logger.record("train/loss", np.mean(mean_losses))


def _map_parts(function: Callable[[np.ndarray], Any], value: Any) -> Any:
    """Apply a function to an array, or to each part of a Dict observation."""
    if isinstance(value, dict):
        return {key: function(part) for key, part in value.items()}
    return function(value)
