"""SAC's update, without autograd."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from stable_baselines3 import SAC

from rlx.algorithms.cpu.old.networks.critics import Critics, squared_errors
from rlx.algorithms.cpu.old.networks.observations import Observations
from rlx.algorithms.cpu.old.networks.optimizer import FlatOptimizer
from rlx.algorithms.cpu.old.networks.squashed_actor import SquashedActor
from rlx.algorithms.cpu.old.off_policy import FastOffPolicy, copy_statistics


class SoftActorCritic(FastOffPolicy):
    """The update of SAC, whose three methods about values TQC overrides."""

    # All of these come from the stock class.
    actor: Any
    critic: Any
    ent_coef_optimizer: Any
    ent_coef_tensor: Any
    log_ent_coef: Any
    batch_norm_stats: list[Any]
    batch_norm_stats_target: list[Any]
    target_entropy: Any
    target_update_interval: int

    def _make_networks(self) -> tuple[SquashedActor, Critics, FlatOptimizer | None]:
        tuner = FlatOptimizer(self.ent_coef_optimizer) if self.ent_coef_optimizer else None
        return SquashedActor(self.policy), Critics(self.policy), tuner

    def _explore(self, observations: Observations) -> np.ndarray:
        return self._networks[0].act(observations)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        self._begin_update(self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer)
        actor, critics, _ = self._networks
        history: dict[str, list[float]] = defaultdict(list)
        for gradient_step in range(gradient_steps):
            batch = self._sample_batch(batch_size)
            count = len(batch.rewards)
            actions, log_probs, descend = actor.sample(batch.observations, batch.next_observations)
            log_prob = float(log_probs[:count].sum()) / count
            ent_coef = self._tune_ent_coef(log_prob, history)
            history["ent_coef"].append(ent_coef)

            next_values = critics.target_values(batch.next_observations, actions[count:])
            next_values = self._pessimistic(next_values) - ent_coef * log_probs[count:]
            targets = batch.rewards + batch.discounts * next_values
            loss = critics.fit(batch.observations, batch.actions, targets, self._critic_loss)
            history["critic_loss"].append(loss)

            value, action_gradient = self._objective(critics, batch.observations, actions[:count])
            history["actor_loss"].append(ent_coef * log_prob - value)
            descend(-action_gradient, ent_coef / count)

            if gradient_step % self.target_update_interval == 0:
                critics.update_targets(self.tau)
                copy_statistics(self.batch_norm_stats, self.batch_norm_stats_target)
        self._n_updates += gradient_steps
        self._record_update(**history)

    def _pessimistic(self, values: np.ndarray) -> np.ndarray:
        """What the critics learn towards, of the target networks' values."""
        return np.minimum.reduce(values)

    def _critic_loss(self, values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        return squared_errors(values, targets, 0.5)

    def _objective(
        self, critics: Critics, observations: Observations, actions: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """The value that the actor maximises, and its gradient in the actions."""
        return critics.lowest(observations, actions)

    def _tune_ent_coef(self, log_prob: float, history: dict[str, list[float]]) -> float:
        """Take a step on the entropy coefficient if it is learned; return its value before."""
        _, _, tuner = self._networks
        if tuner is None:
            return self.ent_coef_tensor.item()
        log_ent_coef, gradient = self.log_ent_coef.item(), -(log_prob + float(self.target_entropy))
        history["ent_coef_loss"].append(log_ent_coef * gradient)
        if self.log_ent_coef.data_ptr() != tuner.flat.values.data_ptr():
            # SB3's `load` has given this tensor other memory.
            self.log_ent_coef.data = tuner.flat.values.fill_(log_ent_coef)
        tuner.flat.gradient.fill_(gradient)
        tuner.step()
        return math.exp(log_ent_coef)


class FastSAC(SoftActorCritic, SAC):
    """SAC with a hand-written update."""
