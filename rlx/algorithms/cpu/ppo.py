"""PPO's update, without autograd."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3 import PPO

from rlx.algorithms.cpu.on_policy import FastOnPolicy, standardize


class _Metrics(NamedTuple):
    """What SB3 logs about a minibatch."""

    policy_gradient_loss: float
    value_loss: float
    entropy_loss: float
    clip_fraction: float
    approx_kl: float


class FastPPO(FastOnPolicy, PPO):
    """PPO with a hand-written update."""

    def train(self) -> None:
        self._update_learning_rate(self.policy.optimizer)
        clips = {"clip_range": self.clip_range, "clip_range_vf": self.clip_range_vf}
        ranges = {
            name: float(schedule(self._current_progress_remaining))
            for name, schedule in clips.items()
            if callable(schedule)
        }
        observations = self._observations()
        actions = self.rollout_buffer.actions.reshape(self.n_steps * self.n_envs, -1)
        history: list[_Metrics] = []
        too_far = False
        for _ in range(self.n_epochs):
            epoch_start = len(history)
            for batch in self._minibatches():
                metrics, backward = self._loss(observations[batch], actions[batch], batch, **ranges)
                history.append(metrics)
                too_far = self.target_kl is not None and metrics.approx_kl > 1.5 * self.target_kl
                if too_far:
                    break
                backward()
                del backward  # Frees the activations before the next ones are made.
                self._network.optimizer.step(self.max_grad_norm)
            self._n_updates += 1
            if too_far:
                break

        means = _Metrics(*np.mean(history, axis=0).tolist())._asdict()
        means["approx_kl"] = float(np.mean([each.approx_kl for each in history[epoch_start:]]))
        last = history[-1]
        loss = last.policy_gradient_loss + self.ent_coef * last.entropy_loss
        self._record_update(loss=loss + self.vf_coef * last.value_loss, **means, **ranges)

    def _minibatches(self) -> Iterator[np.ndarray]:
        """Yield the indices of the samples that SB3 would put in each minibatch."""
        order = np.random.permutation(self.n_steps * self.n_envs)
        if not self.rollout_buffer.generator_ready:
            # SB3 numbers the samples environment by environment; they lie step by step.
            environments, steps = np.divmod(order, self.n_steps)
            order = steps * self.n_envs + environments
        for start in range(0, len(order), self.batch_size):
            yield order[start : start + self.batch_size]

    def _loss(
        self,
        observations: np.ndarray,
        actions: np.ndarray,
        batch: np.ndarray,
        clip_range: float,
        clip_range_vf: float | None = None,
    ) -> tuple[_Metrics, Callable[[], None]]:
        """Return a minibatch's losses, and the function that stores their gradient."""
        buffer, count = self.rollout_buffer, len(batch)
        traced = self._network.extractor.trace(observations)
        values, log_probs, entropy, backward = self._network.evaluate_actions(traced, actions)

        advantages = buffer.advantages.take(batch)
        if self.normalize_advantage and count > 1:
            advantages = standardize(advantages)
        log_ratios = log_probs - buffer.log_probs.take(batch)
        ratios = np.exp(log_ratios)
        bounded = np.minimum(np.maximum(ratios, 1 - clip_range), 1 + clip_range)
        gains, bounded_gains = advantages * ratios, advantages * bounded
        log_prob_gradient = gains * (gains <= bounded_gains) / -count

        value_slope: Any = 2 * self.vf_coef / count
        if clip_range_vf is not None:
            old_values = buffer.values.take(batch)
            changes = values - old_values
            values = old_values + changes.clip(-clip_range_vf, clip_range_vf)
            value_slope = np.float32(value_slope) * (np.abs(changes) <= clip_range_vf)
        errors = values - buffer.returns.take(batch)

        metrics = _Metrics(
            policy_gradient_loss=-float(np.minimum(gains, bounded_gains).sum()) / count,
            value_loss=float(np.dot(errors, errors)) / count,
            entropy_loss=-entropy,
            clip_fraction=int(np.count_nonzero(bounded != ratios)) / count,
            approx_kl=float((ratios - 1.0 - log_ratios).sum()) / count,
        )
        return metrics, partial(backward, errors * value_slope, log_prob_gradient, -self.ent_coef)
