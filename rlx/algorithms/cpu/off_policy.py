"""What the off-policy algorithms share: acting and sampling a batch."""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from rlx.algorithms.cpu.networks.extractors import Network
from rlx.algorithms.cpu.networks.observations import Observations, map_arrays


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
        super()._setup_model()
        self._networks = self._make_networks()
        if not self._networks[0].extractor.has_modes:
            # SB3 would visit every layer at each step.
            self.policy.set_training_mode = lambda mode: None  # type: ignore[method-assign]

    @abstractmethod
    def _make_networks(self) -> tuple[Network, *tuple[Any, ...]]:
        """The network that acts, and whatever else the update needs."""

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_networks", "has_callbacks"]

    def predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        # The rollout's own observations need none of SB3's checks and conversions.
        if observation is self._last_obs and not deterministic:
            self.policy.set_training_mode(False)
            return self._explore(observation), state
        return super().predict(observation, state, episode_start, deterministic)

    @abstractmethod
    def _explore(self, observations: Observations) -> np.ndarray:
        """Return the actions that `predict` would."""

    def _unscale(self, actions: np.ndarray) -> np.ndarray:
        shape: Any = self.action_space.shape
        return self.policy.unscale_action(actions.reshape(-1, *shape))

    def _begin_update(self, *optimizers: torch.optim.Optimizer | None) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate([each for each in optimizers if each is not None])

    def _sample_batch(self, size: int) -> Minibatch:
        assert self.replay_buffer is not None
        data = self.replay_buffer.sample(size, env=self._vec_normalize_env)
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


def copy_statistics(sources: list[torch.Tensor], targets: list[torch.Tensor]) -> None:
    """Give a target network's BatchNorm layers the running statistics of their sources."""
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
