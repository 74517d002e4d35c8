"""What DQN, SAC and TD3 share: acting and sampling a batch."""

from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm


class Minibatch(NamedTuple):
    """Transitions sampled from the replay buffer."""

    observations: np.ndarray
    actions: np.ndarray
    next_observations: np.ndarray
    rewards: np.ndarray
    # The weight of the next state's value: zero where the episode ended.
    discounts: np.ndarray


class FastOffPolicy(OffPolicyAlgorithm):
    """The base of the off-policy fast classes."""

    def _setup_model(self) -> None:
        super()._setup_model()
        # No layer here has modes, and SB3 would visit every one of them at each step.
        self.policy.set_training_mode = lambda mode: None  # type: ignore[method-assign]

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_networks", "has_callbacks"]

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        # The rollout's own observations need none of SB3's checks and conversions.
        if observation is self._last_obs and not deterministic:
            assert isinstance(observation, np.ndarray)
            return self._explore(observation), state
        return super().predict(observation, state, episode_start, deterministic)

    @abstractmethod
    def _explore(self, observations: np.ndarray) -> np.ndarray:
        """Return the actions that `predict` would."""

    def _unscale(self, actions: np.ndarray) -> np.ndarray:
        shape: Any = self.action_space.shape
        return self.policy.unscale_action(actions.reshape(-1, *shape))

    def _sample_batch(self, size: int) -> Minibatch:
        assert self.replay_buffer is not None
        data = self.replay_buffer.sample(size, env=self._vec_normalize_env)
        discounts = self.gamma if data.discounts is None else data.discounts.numpy()
        return Minibatch(
            data.observations.numpy(),
            data.actions.numpy(),
            data.next_observations.numpy(),
            data.rewards.numpy(),
            ((1 - data.dones.numpy()) * discounts).astype(np.float32, copy=False),
        )

    def _record_update(self, **histories: list[float]) -> None:
        for name, history in histories.items():
            if history:
                self.logger.record(f"train/{name}", sum(history) / len(history))
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
