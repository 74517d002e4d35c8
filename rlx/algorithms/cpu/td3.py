"""TD3's update, without autograd."""

from typing import NamedTuple

import numpy as np
from stable_baselines3 import DDPG, TD3

from rlx.algorithms.cpu.networks.critics import Critics
from rlx.algorithms.cpu.networks.dense import Mlp
from rlx.algorithms.cpu.networks.distributions import normal_noise
from rlx.algorithms.cpu.networks.extractors import as_rows
from rlx.algorithms.cpu.networks.flat import FlatParameters
from rlx.algorithms.cpu.networks.optimizer import FlatOptimizer
from rlx.algorithms.cpu.off_policy import FastOffPolicy


class _Networks(NamedTuple):
    actor: Mlp
    optimizer: FlatOptimizer
    target: Mlp
    target_flat: FlatParameters
    critics: Critics


class FastTD3(FastOffPolicy, TD3):
    """TD3 with a hand-written update."""

    def _setup_model(self) -> None:
        super()._setup_model()
        optimizer = FlatOptimizer(self.actor.optimizer)
        target_flat = FlatParameters(self.actor_target.parameters())
        self._networks = _Networks(
            Mlp(self.actor.mu, optimizer.flat),
            optimizer,
            Mlp(self.actor_target.mu, target_flat),
            target_flat,
            Critics(self.critic, self.critic_target),
        )

    def _explore(self, observations: np.ndarray) -> np.ndarray:
        return self._unscale(self._networks.actor(as_rows(observations)))

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._update_learning_rate([self.actor.optimizer, self.critic.optimizer])
        actor, optimizer, target, target_flat, critics = self._networks
        actor_losses, critic_losses = [], []
        for _ in range(gradient_steps):
            self._n_updates += 1
            batch = self._sample_batch(batch_size)
            observations = as_rows(batch.observations)
            next_observations = as_rows(batch.next_observations)

            noise = normal_noise(batch.actions.shape) * self.target_policy_noise
            noise = noise.clip(-self.target_noise_clip, self.target_noise_clip)
            next_actions = (target(next_observations) + noise).clip(-1, 1)
            next_values = critics.target_values(next_observations, next_actions)
            targets = batch.rewards + batch.discounts * next_values
            critic_losses.append(critics.fit(observations, batch.actions, targets, 1.0))

            if self._n_updates % self.policy_delay == 0:
                trace = actor.trace(observations)
                value, action_gradient = critics.first(observations, trace[-1])
                actor_losses.append(-value)
                actor.backward(trace, -action_gradient)
                optimizer.step()
                critics.update_targets(self.tau)
                target_flat.follow(optimizer.flat, self.tau)
        self._record_update(actor_loss=actor_losses, critic_loss=critic_losses)


class FastDDPG(FastTD3, DDPG):
    """DDPG, which SB3 defines as TD3 with one critic, no delay and no target noise."""
