"""The updates of SAC and TQC, without autograd."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from stable_baselines3 import SAC

from rlx.algorithms.cpu.networks.extractors import Observations
from rlx.algorithms.cpu.networks.parameters import FlatOptimizer
from rlx.algorithms.cpu.networks.policies import Critics, SquashedActor
from rlx.algorithms.cpu.off_policy import (
    FastOffPolicyAgent,
    History,
    copy_batch_norm_stats,
    mean_value,
    mse_loss,
    quantile_huber_loss,
)
from rlx.distributed.group import SINGLE_PROCESS, ProcessGroup


class FastSACAgent(FastOffPolicyAgent):
    """Soft Actor-Critic (Haarnoja et al., 2018). `alpha` is the entropy coefficient, `ent_coef`."""

    model: SAC

    def __init__(self, model: SAC, group: ProcessGroup = SINGLE_PROCESS) -> None:
        super().__init__(model, group)
        self.actor, self.critics = SquashedActor(model.policy), Critics(model.policy)
        self.networks = [self.actor, self.critics, self.critics.target]
        self.optimizers = [self.actor.optimizer, self.critics.optimizer]
        self.alpha_optimizer = None
        if model.ent_coef_optimizer is not None:
            self.alpha_optimizer = FlatOptimizer(model.ent_coef_optimizer)
            self.optimizers.append(self.alpha_optimizer)

    def explore(self, observations: Observations) -> np.ndarray:
        return self.actor.act(observations)

    def fast_update(self, gradient_steps: int, batch_size: int) -> History:
        model, actor, critics = self.model, self.actor, self.critics
        history: History = defaultdict(list)
        for gradient_step in range(gradient_steps):
            batch = self.sample_minibatch(batch_size)
            n = len(batch.rewards)
            # The first n rows are for s, and the others for s'.
            actions, log_probs, actor_backward = actor.sample(
                batch.observations, batch.next_observations
            )
            mean_log_prob = float(log_probs[:n].sum()) / n
            alpha = self._update_alpha(mean_log_prob, history)
            history["ent_coef"].append(alpha)

            # The critics learn r + gamma * (min Q_target(s', a') - alpha * log pi(a' | s')).
            next_q = critics.target_values(batch.next_observations, actions[n:])
            next_values = self._combine_targets(next_q) - alpha * log_probs[n:]
            targets = batch.rewards + batch.discounts * next_values
            q_values, backward = critics.forward(batch.observations, batch.actions)
            critic_loss, q_grad = self._critic_loss(q_values, targets)
            history["critic_loss"].append(critic_loss)
            backward(q_grad)
            del backward  # Free the activations before the next ones are allocated.
            critics.optimizer.step()

            # The actor minimises alpha * log pi(a | s) - min Q(s, a).
            q_values, backward_to_actions = critics.forward_for_actor(
                batch.observations, actions[:n]
            )
            value, q_grad = self._actor_value(q_values)
            history["actor_loss"].append(alpha * mean_log_prob - value)
            actor_backward(-backward_to_actions(q_grad), alpha / n)
            actor.optimizer.step()

            if gradient_step % model.target_update_interval == 0:
                critics.update_targets(model.tau)
                copy_batch_norm_stats(model.batch_norm_stats, model.batch_norm_stats_target)
        self.n_updates += gradient_steps
        return history

    def _update_alpha(self, mean_log_prob: float, history: History) -> float:
        """Take a step on alpha if it is learned, and return its value before that step."""
        if self.alpha_optimizer is None:
            return self.model.ent_coef_tensor.item()
        # loss = -log(alpha) * (log pi(a | s) + target entropy)
        log_alpha = self.alpha_optimizer.flat.values.item()
        grad = -(mean_log_prob + float(self.model.target_entropy))
        history["ent_coef_loss"].append(log_alpha * grad)
        self.alpha_optimizer.flat.grad.fill_(grad)
        self.alpha_optimizer.step()
        return math.exp(log_alpha)

    # TQC overrides the next three methods. Q values have the shape (critic, sample, quantile).

    def _combine_targets(self, q_values: np.ndarray) -> np.ndarray:
        """Combine the target networks' values in a way that counters overestimation."""
        return np.minimum.reduce(q_values)

    def _critic_loss(self, q_values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        return mse_loss(q_values, targets, weight=0.5)

    def _actor_value(self, q_values: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the mean over the samples of the lowest critic's value, and its gradient."""
        n_critics, n_samples, _ = q_values.shape
        is_lowest = q_values.argmin(axis=0) == np.arange(n_critics)[:, None, None]
        grad = is_lowest * np.float32(1 / n_samples)
        return float(np.vdot(q_values, grad)), grad


class FastTQCAgent(FastSACAgent):
    """Truncated Quantile Critics (Kuznetsov et al., 2020): SAC whose critics learn quantiles."""

    model: Any  # sb3-contrib's TQC, which is no subclass of SAC

    def _combine_targets(self, q_values: np.ndarray) -> np.ndarray:
        """Pool the quantiles of all target networks, and drop the highest."""
        pooled = np.sort(np.concatenate(q_values, axis=1), axis=1)
        n_dropped = self.model.top_quantiles_to_drop_per_net * len(q_values)
        return pooled[:, : pooled.shape[1] - n_dropped]

    def _critic_loss(self, q_values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        return quantile_huber_loss(q_values, targets)

    def _actor_value(self, q_values: np.ndarray) -> tuple[float, np.ndarray]:
        return mean_value(q_values)
