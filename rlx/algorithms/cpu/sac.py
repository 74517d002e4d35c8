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
    clipped_double_q_targets,
    copy_batch_norm_stats,
    lowest_q_loss,
    mse_loss,
    quantile_huber_loss,
)
from rlx.algorithms.cpu.replay_sampler import Minibatch
from rlx.distributed.group import SINGLE_PROCESS, ProcessGroup


class EntropyCoefficient:
    """SAC's `alpha`, which is fixed or learnt."""

    def __init__(self, model: SAC) -> None:
        self._model = model
        self.optimizers: list[FlatOptimizer] = []  # one, if it is learnt
        if model.ent_coef_optimizer is not None:
            self.optimizers.append(FlatOptimizer(model.ent_coef_optimizer))
            flat = self.optimizers[0].flat
            self._log_alpha, self._log_alpha_grad = flat.values.numpy(), flat.grad.numpy()

    def value(self) -> float:
        """Return alpha."""
        if self.optimizers:
            return math.exp(self._log_alpha.item())
        return self._model.ent_coef_tensor.item()

    def update(self, mean_log_prob: float, history: History) -> None:
        """If alpha is learnt, take a step on -log(alpha) * (log pi(a | s) + target entropy)."""
        if self.optimizers:
            grad = -(mean_log_prob + float(self._model.target_entropy))
            history["ent_coef_loss"].append(self._log_alpha.item() * grad)
            self._log_alpha_grad[0] = grad
            self.optimizers[0].step()


class FastSACAgent(FastOffPolicyAgent):
    """Soft Actor-Critic (Haarnoja et al., 2018). `alpha` is the entropy coefficient, `ent_coef`."""

    model: SAC

    def __init__(self, model: SAC, group: ProcessGroup = SINGLE_PROCESS) -> None:
        super().__init__(model, group)
        self.actor, self.critics = SquashedActor(model.policy), Critics(model.policy)
        self.networks = [self.actor, self.critics, self.critics.target]
        self.alpha = EntropyCoefficient(model)
        self.optimizers = [self.actor.optimizer, self.critics.optimizer, *self.alpha.optimizers]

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
            mean_log_prob = sum(log_probs[:n, 0].tolist()) / n
            alpha = self.alpha.value()
            self.alpha.update(mean_log_prob, history)
            history["ent_coef"].append(alpha)

            # The critics learn r + gamma * (min Q_target(s', a') - alpha * log pi(a' | s')).
            next_q = critics.target_values(batch.next_observations, actions[n:])
            targets = self._targets(next_q, batch, log_probs[n:], alpha)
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
            q_loss, q_grad = self._q_loss(q_values)
            history["actor_loss"].append(alpha * mean_log_prob + q_loss)
            actor_backward(backward_to_actions(q_grad), alpha / n)
            actor.optimizer.step()

            if gradient_step % model.target_update_interval == 0:
                critics.update_targets(model.tau)
                copy_batch_norm_stats(model.batch_norm_stats, model.batch_norm_stats_target)
        self.n_updates += gradient_steps
        return history

    # TQC overrides the next three methods. Q values have the shape (critic, sample, quantile).

    def _targets(
        self, next_q: np.ndarray, batch: Minibatch, log_probs: np.ndarray, alpha: float
    ) -> np.ndarray:
        """Return the critics' targets, in a way that counters overestimation."""
        return clipped_double_q_targets(next_q, batch, log_probs, alpha)

    def _critic_loss(self, q_values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        return mse_loss(q_values, targets, weight=0.5)

    def _q_loss(self, q_values: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the term of the actor's loss that the critics give, and its gradient."""
        return lowest_q_loss(q_values)


class FastTQCAgent(FastSACAgent):
    """Truncated Quantile Critics (Kuznetsov et al., 2020): SAC whose critics learn quantiles."""

    model: Any  # sb3-contrib's TQC, which is no subclass of SAC

    def _targets(
        self, next_q: np.ndarray, batch: Minibatch, log_probs: np.ndarray, alpha: float
    ) -> np.ndarray:
        """Pool the quantiles of all target networks, and drop the highest."""
        pooled = np.sort(np.concatenate(next_q, axis=1), axis=1)
        n_kept = pooled.shape[1] - self.model.top_quantiles_to_drop_per_net * len(next_q)
        return batch.rewards + batch.discounts * (pooled[:, :n_kept] - alpha * log_probs)

    def _critic_loss(self, q_values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        return quantile_huber_loss(q_values, targets)

    def _q_loss(self, q_values: np.ndarray) -> tuple[float, np.ndarray]:
        """The actor maximises the mean of all quantiles of all critics."""
        grad = np.full_like(q_values, -1 / q_values.size)
        return float(np.vdot(q_values, grad)), grad
