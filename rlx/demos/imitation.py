"""`Imitation`: how an agent learns from demonstrations. This is what all algorithms share."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from rlx.algorithms.policy import by_key
from rlx.algorithms.sb3.agents import SB3Agent
from rlx.config.schema import TrainConfig
from rlx.demos.descent import Descent
from rlx.demos.transitions import Transitions
from rlx.envs.vector.base import Observation, take_rows

# Fewer transitions than this get fewer gradient steps, down to a share that still fits them.
_AMPLE_TRANSITIONS, _MIN_EFFORT = 2_500, 0.5
_MIN_EPOCHS = 2
_BATCH_SIZE, _IMAGE_BATCH_SIZE, _IMAGE_EFFORT = 256, 32, 0.25
# Errors in an action that are larger than this count linearly, so a rule's jumps blur it less.
_HUBER_BETA = 0.05
# The protection of the clone fades over this share of the budget, up to a number of steps.
_FADE_SHARE, _MAX_FADE_STEPS = 0.5, 100_000


class Imitation(ABC):
    """Clones a demonstrator into an agent, and then keeps training from undoing that.

    A new run calls `observe` and `clone` once or several times, and then `prepare_to_train`.
    """

    def __init__(self, agent: SB3Agent, config: TrainConfig) -> None:
        self.agent, self.config = agent, config
        self.model: Any = agent.model
        self.fade_steps = min(_FADE_SHARE * config.total_timesteps, _MAX_FADE_STEPS)
        self.is_continuous = isinstance(self.model.action_space, spaces.Box)
        parts = by_key(self.model.observation_space).values()
        self._has_images = any(is_image_space(part, normalized_image=True) for part in parts)
        self.batch_size = _IMAGE_BATCH_SIZE if self._has_images else _BATCH_SIZE

    @abstractmethod
    def actor_parameters(self) -> list[torch.Tensor]:
        """Return the parameters that decide the actions."""

    @abstractmethod
    def cloning_loss(
        self, observations: Observation, labels: torch.Tensor, masks: np.ndarray | None
    ) -> torch.Tensor:
        """Return how far the policy is from the demonstrator, on `to_inputs` and `to_labels`."""

    @abstractmethod
    def prepare_to_train(self, demonstrated: Transitions, explored: Transitions) -> None:
        """Fit the value function. `explored` is the part that is most like training's own steps."""

    def observe(self, data: Transitions) -> None:
        """Add new steps to the normaliser's statistics."""
        if (normalizer := self.agent.normalizer) is None:
            return
        if normalizer.norm_obs:
            for key, statistics in by_key(normalizer.obs_rms).items():
                statistics.update(by_key(data.observations)[key].astype(float))
        normalizer.ret_rms.update(running_returns(data, normalizer.gamma))

    def clone(self, data: Transitions, steps: int) -> None:
        """Fit the policy to the demonstrator's actions, in about `steps` gradient steps."""
        inputs, labels = self.to_inputs(data.observations), self.to_labels(data.labels)
        steps = max(self.scaled_steps(steps, data), _MIN_EPOCHS * data.size // self.batch_size)
        descent = Descent(self.actor_parameters(), steps)
        self.agent.policy.set_training_mode(True)
        for _ in range(steps):
            rows = np.random.randint(data.size, size=self.batch_size)
            masks = None if data.masks is None else data.masks[rows]
            descent.step(self.cloning_loss(take_rows(inputs, rows), labels[rows], masks))
            self.constrain_weights()
        self.agent.policy.set_training_mode(False)

    def constrain_weights(self) -> None:  # noqa: B027
        """Do what the algorithm's own update does to the weights after each gradient step."""

    def explore(self, observations: Observation, masks: np.ndarray | None) -> np.ndarray:
        """Return the clone's actions, with about the noise that training begins with."""
        options = {} if masks is None else {"action_masks": masks}
        actions, _ = self.model.predict(
            self._normalized(observations), deterministic=self.is_continuous, **options
        )
        if not self.is_continuous:
            return actions
        space = self.model.action_space
        noise = np.random.normal(0, self.config.demos.noise, actions.shape)
        noisy = actions + noise * (space.high - space.low) / 2
        return noisy.clip(space.low, space.high).astype(actions.dtype)

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume needs in place of the source."""
        return {"fade_steps": self.fade_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.fade_steps = state["fade_steps"]

    @property
    def faded(self) -> float:
        """How far the protection of the clone has faded, from 0 to 1."""
        return min(self.model.num_timesteps / self.fade_steps, 1.0)

    def scaled_steps(self, steps: int, data: Transitions) -> int:
        """Return a number of gradient steps, lowered for few transitions and for convolutions."""
        share = min(max(data.size / _AMPLE_TRANSITIONS, _MIN_EFFORT), 1.0)
        return max(round(steps * share * (_IMAGE_EFFORT if self._has_images else 1)), 1)

    def to_inputs(self, observations: Observation) -> Observation:
        """Return observations as the network takes them: normalised, and as tensors."""
        return self.agent.policy.obs_to_tensor(self._normalized(observations))[0]

    def to_labels(self, actions: np.ndarray) -> torch.Tensor:
        """Return actions as a tensor. Continuous ones become rows of numbers from -1 to 1."""
        if self.is_continuous:
            actions = self.agent.policy.scale_action(actions).reshape(len(actions), -1)
        return torch.as_tensor(actions, dtype=torch.float32, device=self.model.device)

    def _normalized(self, observations: Observation) -> Observation:
        normalizer = self.agent.normalizer
        return normalizer.normalize_obs(observations) if normalizer else observations


def action_loss(actions: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Return the mean distance of continuous actions from the demonstrator's."""
    return torch.nn.functional.smooth_l1_loss(actions, labels, beta=_HUBER_BETA)


def running_returns(data: Transitions, gamma: float) -> np.ndarray:
    """Return the discounted sum of each episode's rewards so far, as VecNormalize keeps it."""
    returns, total = [], 0.0
    for reward, is_done in zip(data.rewards.tolist(), data.dones.tolist(), strict=True):
        returns.append(total := gamma * total + reward)
        if is_done:
            total = 0.0
    return np.array(returns)
