"""SAC's update, without autograd."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN, Actor

from rlx.algorithms.cpu.networks.critics import Critics
from rlx.algorithms.cpu.networks.dense import Dense, Mlp
from rlx.algorithms.cpu.networks.distributions import HALF_LOG_2PI, normal_noise
from rlx.algorithms.cpu.networks.extractors import as_rows
from rlx.algorithms.cpu.networks.optimizer import FlatOptimizer
from rlx.algorithms.cpu.off_policy import FastOffPolicy

# What SB3's SquashedDiagGaussianDistribution adds to keep a logarithm finite.
_EPSILON = 1e-6


class _Sample(NamedTuple):
    actions: np.ndarray
    mean_log_prob: float
    next_actions: np.ndarray
    next_log_probs: np.ndarray
    # Takes an optimiser step, given the gradients of the actions and of every log-probability.
    descend: Callable[[np.ndarray, float], None]


class SquashedActor:
    """SAC's actor, whose actions are the tanh of a Gaussian sample."""

    def __init__(self, actor: Actor) -> None:
        self._optimizer = FlatOptimizer(actor.optimizer)
        self._body = Mlp(actor.latent_pi, self._optimizer.flat)
        self._mean = Dense(cast(torch.nn.Linear, actor.mu), self._optimizer.flat)
        self._log_std = Dense(cast(torch.nn.Linear, actor.log_std), self._optimizer.flat)

    def act(self, observations: np.ndarray) -> np.ndarray:
        """Draw one action, between -1 and 1, for each observation."""
        body = self._body(observations)
        std = np.exp(self._log_std.forward(body).clip(LOG_STD_MIN, LOG_STD_MAX))
        return np.tanh(self._mean.forward(body) + normal_noise(std.shape) * std)

    def sample(self, observations: np.ndarray, next_observations: np.ndarray) -> _Sample:
        """Sample for both in one pass; only the actions for `observations` are learnt from."""
        count = len(observations)
        body = self._body.trace(np.concatenate([observations, next_observations]))
        means, raw_log_std = self._mean.forward(body[-1]), self._log_std.forward(body[-1])
        log_std = raw_log_std.clip(LOG_STD_MIN, LOG_STD_MAX)
        noise = np.concatenate([normal_noise((count, means.shape[1])) for _ in range(2)])
        offsets = noise * np.exp(log_std)
        # Near 1 the last bit of tanh decides the log-probability, so this one is torch's.
        actions = torch.from_numpy(means + offsets).tanh_().numpy()
        slopes = 1.0 - actions * actions
        log_probs = -0.5 * noise * noise - log_std - HALF_LOG_2PI - np.log(slopes + _EPSILON)
        log_probs = log_probs.sum(axis=1, keepdims=True)

        def descend(action_gradient: np.ndarray, log_prob_gradient: float) -> None:
            squashing = 2 * log_prob_gradient * actions / (slopes + _EPSILON)
            to_mean = (action_gradient + squashing[:count]) * slopes[:count]
            unclipped = (log_std == raw_log_std)[:count]
            to_log_std = (to_mean * offsets[:count] - log_prob_gradient) * unclipped
            trace = [activations[:count] for activations in body]
            self._mean.store_gradients(trace[-1], to_mean)
            self._log_std.store_gradients(trace[-1], to_log_std)
            heads = np.concatenate([self._mean.weight, self._log_std.weight])
            self._body.backward(trace, np.concatenate([to_mean, to_log_std], axis=1) @ heads)
            self._optimizer.step()

        log_prob = float(log_probs[:count].mean())
        return _Sample(actions[:count], log_prob, actions[count:], log_probs[count:], descend)


class FastSAC(FastOffPolicy, SAC):
    """SAC with a hand-written update."""

    def _setup_model(self) -> None:
        super()._setup_model()
        tuner = FlatOptimizer(self.ent_coef_optimizer) if self.ent_coef_optimizer else None
        self._networks = SquashedActor(self.actor), Critics(self.critic, self.critic_target), tuner

    def _explore(self, observations: np.ndarray) -> np.ndarray:
        actor, _, _ = self._networks
        return self._unscale(actor.act(as_rows(observations)))

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        self._update_learning_rate([each for each in optimizers if each is not None])
        actor, critics, _ = self._networks
        history: dict[str, list[float]] = defaultdict(list)
        for gradient_step in range(gradient_steps):
            batch = self._sample_batch(batch_size)
            observations = as_rows(batch.observations)
            next_observations = as_rows(batch.next_observations)

            sample = actor.sample(observations, next_observations)
            ent_coef = self._tune_ent_coef(sample.mean_log_prob, history)
            history["ent_coef"].append(ent_coef)

            next_values = critics.target_values(next_observations, sample.next_actions)
            next_values -= ent_coef * sample.next_log_probs
            targets = batch.rewards + batch.discounts * next_values
            history["critic_loss"].append(critics.fit(observations, batch.actions, targets, 0.5))

            value, action_gradient = critics.lowest(observations, sample.actions)
            history["actor_loss"].append(ent_coef * sample.mean_log_prob - value)
            sample.descend(-action_gradient, ent_coef / batch_size)

            if gradient_step % self.target_update_interval == 0:
                critics.update_targets(self.tau)
        self._n_updates += gradient_steps
        self._record_update(**history)

    def _tune_ent_coef(self, log_prob: float, history: dict[str, list[float]]) -> float:
        """Take a step on the entropy coefficient if it is learned; return its value before."""
        _, _, tuner = self._networks
        if tuner is None or self.log_ent_coef is None:
            return self.ent_coef_tensor.item()
        log_ent_coef, gradient = self.log_ent_coef.item(), -(log_prob + float(self.target_entropy))
        history["ent_coef_loss"].append(log_ent_coef * gradient)
        # SB3's `load` gives this tensor other memory.
        self.log_ent_coef.data = tuner.flat.values.fill_(log_ent_coef)
        tuner.flat.gradient.fill_(gradient)
        tuner.step()
        return math.exp(log_ent_coef)
