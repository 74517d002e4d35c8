"""What the off-policy algorithms share: acting and sampling a batch."""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from rlx.algorithms.cpu.old.networks.extractors import Network
from rlx.algorithms.cpu.old.networks.observations import Observations, map_arrays
from rlx.algorithms.cpu.old.networks.optimizer import building_without_dynamo


class Minibatch(NamedTuple):
    """Transitions sampled from the replay buffer."""

    observations: Observations
    actions: np.ndarray
    next_observations: Observations
    rewards: np.ndarray
    # The weight of the next state's value: zero where the episode ended.
    discounts: np.ndarray


class FastOffPolicy(OffPolicyAlgorithm):
    """The base of the off-policy fast classes."""

    _networks: tuple[Any, ...]

    def _setup_model(self) -> None:
        with building_without_dynamo():
            super()._setup_model()
        self._networks = self._make_networks()
        if not self._networks[0].extractor.has_modes:
            # SB3 would visit every layer at each step.
            self.policy.set_training_mode = lambda mode: None  # type: ignore[method-assign]

    @abstractmethod
    def _make_networks(self) -> tuple[Network, *tuple[Any, ...]]:
        """The network that acts, and whatever else the update needs."""

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_networks"]

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """SB3's pair of actions, to take and to store, without the checks of its `predict`."""
        if self.num_timesteps < learning_starts:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        actions, space = self._explore(self._last_obs), self.action_space
        if not isinstance(space, spaces.Box):
            return actions, actions
        actions = actions.reshape(-1, *space.shape)
        if action_noise is not None:
            actions = np.clip(actions + action_noise(), -1, 1)
        low, high = space.low[None], space.high[None]
        return low + 0.5 * (actions + 1.0) * (high - low), actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observations,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        """SB3's, without its copies in the usual case: a plain buffer, and no episode's end."""
        buffer = replay_buffer
        is_plain = type(buffer) is ReplayBuffer and not buffer.optimize_memory_usage
        if not is_plain or self._vec_normalize_env or new_obs.ndim < 2 or True in dones.tolist():
            super()._store_transition(buffer, buffer_action, new_obs, reward, dones, infos)
            return
        row = buffer.pos
        buffer.observations[row] = self._last_original_obs = self._last_obs
        buffer.next_observations[row] = self._last_obs = new_obs
        buffer.actions[row] = buffer_action.reshape(buffer.n_envs, -1)
        buffer.rewards[row], buffer.dones[row] = reward, dones
        if buffer.handle_timeout_termination:
            buffer.timeouts[row] = [info.get("TimeLimit.truncated", False) for info in infos]
        buffer.pos = (row + 1) % buffer.buffer_size
        buffer.full = buffer.full or buffer.pos == 0

    @abstractmethod
    def _explore(self, observations: Observations) -> np.ndarray:
        """The actions that `predict` would give, but continuous ones between -1 and 1."""

    def _begin_update(self, *optimizers: torch.optim.Optimizer | None) -> None:
        if self._networks[0].extractor.has_modes:
            self.policy.set_training_mode(True)
        self._update_learning_rate([each for each in optimizers if each is not None])

    def _sample_batch(self, size: int) -> Minibatch:
        buffer, normalizer = self.replay_buffer, self._vec_normalize_env
        assert buffer is not None
        if type(buffer) is ReplayBuffer and not (buffer.optimize_memory_usage or normalizer):
            return _sample_rows(buffer, size, self.gamma)
        data = buffer.sample(size, env=normalizer)
        discounts = self.gamma if data.discounts is None else data.discounts.numpy()
        return Minibatch(
            map_arrays(torch.Tensor.numpy, data.observations),
            data.actions.numpy(),
            map_arrays(torch.Tensor.numpy, data.next_observations),
            data.rewards.numpy(),
            ((1 - data.dones.numpy()) * discounts).astype(np.float32, copy=False),
        )

    def _record_update(self, **histories: list[float]) -> None:
        for name, history in histories.items():
            if history:
                self.logger.record(f"train/{name}", sum(history) / len(history))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")


def _sample_rows(buffer: ReplayBuffer, size: int, gamma: float) -> Minibatch:
    """The transitions that `buffer.sample` would draw, in a third of its time."""
    rows = np.random.randint(0, buffer.size(), size=size)
    if buffer.n_envs > 1:
        rows = rows * buffer.n_envs + np.random.randint(0, buffer.n_envs, size=size)
    observations, actions, following = (
        each.reshape(-1, *each.shape[2:]).take(rows, axis=0)
        for each in (buffer.observations, buffer.actions, buffer.next_observations)
    )
    rows = rows[:, None]
    goes_on = buffer.dones.take(rows) <= buffer.timeouts.take(rows)
    discounts = goes_on * np.float32(gamma)
    return Minibatch(observations, actions, following, buffer.rewards.take(rows), discounts)


def copy_statistics(sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
    """Give a target network's BatchNorm layers the running statistics of their sources."""
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
