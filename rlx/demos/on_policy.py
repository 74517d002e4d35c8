"""Demonstrations for PPO, A2C and TRPO: a clone, a critic that fits it, and small first updates."""

import contextlib
import functools
from collections.abc import Iterator

import numpy as np
import torch

from rlx.algorithms.action_scale import ActionScale, scale_actions
from rlx.algorithms.sb3.agents import OnPolicyAgent
from rlx.algorithms.sb3.inference import has_own_distribution
from rlx.config.schema import TrainConfig
from rlx.demos.descent import Descent
from rlx.demos.imitation import Imitation, action_loss
from rlx.demos.transitions import Transitions
from rlx.envs.vector.base import Observation, take_rows

# With this bonus, the clone gives each other discrete action a probability of about 1%.
_ENTROPY_BONUS = 0.2
_MIN_LOG_PROB = -1e4  # A masked action has far less, and teaches nothing.
_VALUE_STEPS, _VALUE_SWEEPS, _VALUE_LAMBDA = 400, 20, 0.95
_MAX_VALUE_TRANSITIONS = 20_000
_CHUNK = 2_048  # The most observations in one pass, which bounds the memory for images.


class OnPolicyImitation(Imitation):
    """The imitation of an actor-critic that learns from fresh rollouts."""

    agent: OnPolicyAgent

    def __init__(self, agent: OnPolicyAgent, config: TrainConfig) -> None:
        super().__init__(agent, config)
        agent.around_update = self._damping_actor

    def actor_parameters(self) -> list[torch.Tensor]:
        critic = set(self._critic_parameters())
        return [each for each in self.agent.policy.parameters() if each not in critic]

    def clone(self, data: Transitions, steps: int) -> None:
        scale = self._action_scale
        with scale.in_unit_range() if scale else contextlib.nullcontext():
            super().clone(data, steps)

    def cloning_loss(
        self, observations: Observation, labels: torch.Tensor, masks: np.ndarray | None
    ) -> torch.Tensor:
        policy = self.model.policy
        options = {} if masks is None else {"action_masks": masks}
        distribution = policy.get_distribution(observations, **options)
        if not self.is_continuous:
            log_probs = distribution.log_prob(labels).clamp(min=_MIN_LOG_PROB)
            return -(log_probs + _ENTROPY_BONUS * distribution.entropy()).mean()
        actions = distribution.mode()
        if not (self._action_scale or policy.squash_output):
            center, half_range = self._action_range
            actions = (actions - center) / half_range
        # Actions are clipped, so one that lies beyond the demonstrator's bound is right.
        is_right = (labels.abs() > 0.999) & (actions * labels > 1)
        return action_loss(torch.where(is_right, labels, actions), labels)

    def prepare_to_train(self, demonstrated: Transitions, explored: Transitions) -> None:
        recent = explored.take(np.arange(explored.size)[-_MAX_VALUE_TRANSITIONS:])
        inputs = self.to_inputs(recent.observations)
        if self.is_continuous and not has_own_distribution(self.model.policy):
            self._set_noise(take_rows(inputs, np.arange(min(recent.size, _CHUNK))))
        self._fit_values(recent, inputs)

    @functools.cached_property
    def _action_scale(self) -> ActionScale | None:
        """Cloning works from -1 to 1 even without `normalize.actions`, where it can."""
        if self.config.normalize.actions or self.model.use_sde:
            return self.agent.action_scale
        return scale_actions(self.model)

    @functools.cached_property
    def _action_range(self) -> tuple[torch.Tensor, torch.Tensor]:
        space, device = self.model.action_space, self.model.device
        low, high = (torch.tensor(end.ravel(), device=device) for end in (space.low, space.high))
        return (low + high).float() / 2, (high - low).float() / 2

    def _critic_parameters(self) -> list[torch.Tensor]:
        """Return the parameters on which only the values depend."""
        policy = self.model.policy
        modules = [policy.value_net, getattr(policy.mlp_extractor, "value_net", None)]
        if not policy.share_features_extractor:
            modules.append(policy.vf_features_extractor)
        return [each for module in modules if module is not None for each in module.parameters()]

    @torch.no_grad()
    def _set_noise(self, inputs: Observation) -> None:
        """Give the actions a spread of `demos.noise`. gSDE's has to be measured for that."""
        policy = self.model.policy
        spread = policy.get_distribution(inputs).distribution.stddev.mean(dim=0)
        wanted = self.config.demos.noise * (1 if policy.squash_output else self._action_range[1])
        shift = (wanted / spread).log()
        policy.log_std += shift if policy.log_std.shape[-1] == len(shift) else shift.mean()

    def _fit_values(self, data: Transitions, inputs: Observation) -> None:
        """Fit the critic to lambda-returns, which are computed anew from it for each sweep."""
        policy, normalizer = self.model.policy, self.agent.normalizer
        next_inputs = self.to_inputs(data.next_observations)
        rewards = normalizer.normalize_reward(data.rewards) if normalizer else data.rewards
        steps = self.scaled_steps(_VALUE_STEPS // _VALUE_SWEEPS, data)
        descent = Descent(self._critic_parameters(), steps * _VALUE_SWEEPS)
        for _ in range(_VALUE_SWEEPS):
            next_values = self._values(next_inputs, data.size).tolist()
            returns = _lambda_returns(data, rewards.tolist(), next_values, self.model.gamma)
            targets = torch.tensor(returns, device=self.model.device)
            if (bias := getattr(policy.value_net, "bias", None)) is not None:
                # Gradient steps would take long to reach returns that are far from 0.
                bias.data += (targets - self._values(inputs, data.size)).mean()
            for _ in range(steps):
                rows = np.random.randint(data.size, size=self.batch_size)
                values = policy.predict_values(take_rows(inputs, rows)).flatten()
                descent.step(torch.nn.functional.mse_loss(values, targets[rows]))

    @torch.no_grad()
    def _values(self, inputs: Observation, size: int) -> torch.Tensor:
        chunks = np.split(np.arange(size), range(_CHUNK, size, _CHUNK))
        values = [self.model.policy.predict_values(take_rows(inputs, rows)) for rows in chunks]
        return torch.cat(values).flatten()

    @contextlib.contextmanager
    def _damping_actor(self) -> Iterator[None]:
        """Keep only a growing share of the actor's change in an update.

        Meanwhile the critic adjusts to training's own episodes, and the optimiser to its gradients.
        """
        share = self.faded
        parameters = self.actor_parameters() if share < 1 else []
        before = [parameter.data.clone() for parameter in parameters]
        yield
        for parameter, old in zip(parameters, before, strict=True):
            parameter.data.lerp_(old, 1 - share)


def _lambda_returns(
    data: Transitions, rewards: list[float], next_values: list[float], gamma: float
) -> list[float]:
    """Return each step's TD(lambda) target. The last step of `data` ends an episode."""
    terminated, truncated = data.terminated.tolist(), data.truncated.tolist()
    returns, following = [0.0] * data.size, 0.0
    for step in reversed(range(data.size)):
        if terminated[step]:
            following = 0.0
        elif truncated[step]:
            following = next_values[step]
        else:
            following = _VALUE_LAMBDA * following + (1 - _VALUE_LAMBDA) * next_values[step]
        returns[step] = following = rewards[step] + gamma * following
    return returns
