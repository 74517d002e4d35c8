"""The update of PPO and maskable PPO, without autograd."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import numpy as np
from stable_baselines3 import PPO

from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.dense import as_floats
from rlx.algorithms.cpu.networks.extractors import Observations
from rlx.algorithms.cpu.networks.kernels import floats
from rlx.algorithms.cpu.on_policy import FastOnPolicyAgent
from rlx.distributed.gradients import KL_MARGIN
from rlx.envs.vector.base import map_nested


class _Minibatch(NamedTuple):
    observations: Observations
    actions: np.ndarray
    advantages: np.ndarray
    old_log_probs: np.ndarray
    old_values: np.ndarray
    returns: np.ndarray
    masks: np.ndarray | None


class _Metrics(NamedTuple):
    """What SB3 logs about a minibatch."""

    policy_gradient_loss: float
    value_loss: float
    entropy_loss: float
    clip_fraction: float
    approx_kl: float


class FastPPOAgent(FastOnPolicyAgent):
    """Proximal Policy Optimization (Schulman et al., 2017), with or without action masks."""

    model: PPO  # or MaskablePPO, which has the same hyperparameters

    def fast_update(self) -> dict[str, float]:
        model = self.model
        schedules = {"clip_range": model.clip_range, "clip_range_vf": model.clip_range_vf}
        clip_ranges = {
            name: float(schedule(self.progress_remaining))
            for name, schedule in schedules.items()
            if callable(schedule)
        }
        history: list[_Metrics] = []
        stopped_early = False
        for _ in range(model.n_epochs):
            epoch_start = len(history)
            for batch in self._minibatches():
                metrics, backward = self._loss(batch, **clip_ranges)
                history.append(metrics)
                if stopped_early := self._exceeds_target_kl(metrics.approx_kl):
                    break
                backward()
                del backward, batch  # Free the activations before the next ones are allocated.
                self.optimizer_step()
            self.n_updates += 1
            if stopped_early:
                break

        # SB3 logs the KL divergence of the last epoch, and the total loss of the last minibatch.
        means = _Metrics(*np.mean(history, axis=0).tolist())._asdict()
        means["approx_kl"] = float(np.mean([entry.approx_kl for entry in history[epoch_start:]]))
        last = history[-1]
        loss = last.policy_gradient_loss + model.ent_coef * last.entropy_loss
        return {"loss": loss + model.vf_coef * last.value_loss, **means, **clip_ranges}

    def _loss(
        self, batch: _Minibatch, clip_range: float, clip_range_vf: float = math.inf
    ) -> tuple[_Metrics, Callable[[], None]]:
        """Return a minibatch's losses, and the function that stores their gradient."""
        model, network, batch_size = self.model, self.network, len(batch.actions)
        values, log_probs, entropy, backward = network.evaluate_actions(
            network.extractor.forward(batch.observations), batch.actions, batch.masks
        )

        # ratio = exp(log_prob - old_log_prob)
        # policy_loss = -mean(min(advantage * ratio, advantage * clip(ratio, 1 ± clip_range)))
        # value_loss = mean((clip(value, old_value ± clip_range_vf) - return)^2)
        # loss = policy_loss + vf_coef * value_loss - ent_coef * entropy
        log_prob_grad = np.empty(batch_size, np.float32)
        value_grad = np.empty(batch_size, np.float32)
        loss = kernels.library().ppo_loss(
            as_floats(log_probs, batch_size),
            as_floats(batch.old_log_probs, batch_size),
            as_floats(batch.advantages, batch_size),
            as_floats(values, batch_size),
            as_floats(batch.old_values, batch_size),
            as_floats(batch.returns, batch_size),
            batch_size,
            clip_range,
            clip_range_vf,
            model.vf_coef,
            floats(log_prob_grad),
            floats(value_grad),
        )
        metrics = _Metrics(
            loss.policy_loss, loss.value_loss, -entropy, loss.clip_fraction, loss.approx_kl
        )
        return metrics, partial(backward, value_grad, log_prob_grad, -model.ent_coef)

    def _exceeds_target_kl(self, approx_kl: float) -> bool:
        if self.model.target_kl is None:
            return False
        mean_kl = self.group.all_reduce(np.array([approx_kl]))[0] / self.group.size
        return bool(mean_kl > KL_MARGIN * self.model.target_kl)

    def _minibatches(self) -> Iterator[_Minibatch]:
        """Yield one epoch, with the samples that SB3 would put in each minibatch."""
        model, buffer = self.model, self.model.rollout_buffer
        n_samples = model.n_steps * model.n_envs
        order = np.random.permutation(n_samples)
        if not buffer.generator_ready:
            # SB3 numbers the samples by environment and then step. They are stored the other way.
            envs, steps = np.divmod(order, model.n_steps)
            order = steps * model.n_envs + envs
        advantages = buffer.advantages.take(order)
        if model.normalize_advantage:
            advantages = self.normalize_advantages(advantages, model.batch_size)
        observations = self.stored_observations()
        actions = buffer.actions.reshape(n_samples, -1).take(order, axis=0)
        log_probs, values = buffer.log_probs.take(order), buffer.values.take(order)
        returns = buffer.returns.take(order)
        for start in range(0, n_samples, model.batch_size):
            rows = slice(start, start + model.batch_size)
            yield _Minibatch(
                map_nested(methodcaller("take", order[rows], 0), observations),
                actions[rows],
                advantages[rows],
                log_probs[rows],
                values[rows],
                returns[rows],
                self.stored_masks(order[rows]),
            )
