"""PPO's update, without autograd."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3 import PPO

from rlx.algorithms.cpu.old.networks.observations import Observations, map_arrays
from rlx.algorithms.cpu.old.on_policy import ALONE, FastOnPolicy, standardize
from rlx.distributed.gradients import KL_MARGIN
from rlx.distributed.group import ProcessGroup


class _Minibatch(NamedTuple):
    observations: Observations
    actions: np.ndarray
    advantages: np.ndarray
    log_probs: np.ndarray
    values: np.ndarray
    returns: np.ndarray
    masks: np.ndarray | None


class _Metrics(NamedTuple):
    """What SB3 logs about a minibatch."""

    policy_gradient_loss: float
    value_loss: float
    entropy_loss: float
    clip_fraction: float
    approx_kl: float


class ProximalPolicyOptimization(FastOnPolicy):
    """The update of PPO, with or without masks."""

    # All of these come from the stock class.
    batch_size: Any
    n_epochs: int
    clip_range: Any
    clip_range_vf: Any
    normalize_advantage: bool
    target_kl: float | None

    def train(self, strategy: ProcessGroup = ALONE) -> None:
        self._begin_update()
        clips = {"clip_range": self.clip_range, "clip_range_vf": self.clip_range_vf}
        ranges = {
            name: float(schedule(self._current_progress_remaining))
            for name, schedule in clips.items()
            if callable(schedule)
        }
        history: list[_Metrics] = []
        too_far = False
        for _ in range(self.n_epochs):
            epoch_start = len(history)
            for batch in self._minibatches(strategy):
                metrics, backward = self._loss(batch, **ranges)
                history.append(metrics)
                if self.target_kl is not None:
                    kl = strategy.all_reduce(np.array([metrics.approx_kl]))[0] / strategy.size
                    if too_far := kl > KL_MARGIN * self.target_kl:
                        break
                backward()
                del backward, batch  # Frees the activations before the next ones are made.
                self._step(strategy)
            self._n_updates += 1
            if too_far:
                break

        means = _Metrics(*np.mean(history, axis=0).tolist())._asdict()
        means["approx_kl"] = float(np.mean([each.approx_kl for each in history[epoch_start:]]))
        last = history[-1]
        loss = last.policy_gradient_loss + self.ent_coef * last.entropy_loss
        self._record_update(loss=loss + self.vf_coef * last.value_loss, **means, **ranges)

    def _minibatches(self, strategy: ProcessGroup) -> Iterator[_Minibatch]:
        """One epoch, with the samples that SB3 would put in each minibatch."""
        buffer, count = self.rollout_buffer, self.n_steps * self.n_envs
        order = np.random.permutation(count)
        if not buffer.generator_ready:
            # SB3 numbers the samples environment by environment; they lie step by step.
            environments, steps = np.divmod(order, self.n_steps)
            order = steps * self.n_envs + environments
        advantages = buffer.advantages.take(order)
        if self.normalize_advantage:
            advantages = standardize(advantages, self.batch_size, strategy)
        observations, actions = self._observations(), buffer.actions.reshape(count, -1)[order]
        log_probs, values, returns = (
            each.take(order) for each in (buffer.log_probs, buffer.values, buffer.returns)
        )
        for start in range(0, count, self.batch_size):
            part = slice(start, start + self.batch_size)
            yield _Minibatch(
                map_arrays(itemgetter(order[part]), observations),
                actions[part],
                advantages[part],
                log_probs[part],
                values[part],
                returns[part],
                self._stored_masks(order[part]),
            )

    def _loss(
        self, batch: _Minibatch, clip_range: float, clip_range_vf: float | None = None
    ) -> tuple[_Metrics, Callable[[], None]]:
        """Return a minibatch's losses, and the function that stores their gradient."""
        network, count = self._network, len(batch.actions)
        values, log_probs, entropy, backward = network.evaluate_actions(
            network.extractor.trace(batch.observations), batch.actions, batch.masks
        )
        log_ratios = log_probs - batch.log_probs
        ratios = np.exp(log_ratios)
        bounded = np.minimum(np.maximum(ratios, 1 - clip_range), 1 + clip_range)
        gains, bounded_gains = batch.advantages * ratios, batch.advantages * bounded
        log_prob_gradient = gains * (gains <= bounded_gains) / -count

        value_slope: Any = 2 * self.vf_coef / count
        if clip_range_vf is not None:
            changes = values - batch.values
            values = batch.values + changes.clip(-clip_range_vf, clip_range_vf)
            value_slope = np.float32(value_slope) * (np.abs(changes) <= clip_range_vf)
        errors = values - batch.returns

        metrics = _Metrics(
            policy_gradient_loss=-float(np.minimum(gains, bounded_gains).sum()) / count,
            value_loss=float(np.dot(errors, errors)) / count,
            entropy_loss=-entropy,
            clip_fraction=int(np.count_nonzero(bounded != ratios)) / count,
            approx_kl=float((ratios - 1.0 - log_ratios).sum()) / count,
        )
        return metrics, partial(backward, errors * value_slope, log_prob_gradient, -self.ent_coef)


class FastPPO(ProximalPolicyOptimization, PPO):
    """PPO with a hand-written update."""
