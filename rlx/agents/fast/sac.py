"""SAC's update, without autograd."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN, Actor

from rlx.agents.fast.critics import Critics
from rlx.agents.fast.dense import Mlp
from rlx.agents.fast.distributions import HALF_LOG_2PI, normal_noise
from rlx.agents.fast.extractors import as_rows
from rlx.agents.fast.off_policy import FastOffPolicy
from rlx.agents.fast.optimizer import FlatOptimizer

# What SB3's SquashedDiagGaussianDistribution adds to keep a logarithm finite.
_EPSILON = 1e-6


class SquashedActor:
    """Actions are the tanh of a Gaussian sample."""

    def __init__(self, actor: Actor) -> None:
        self._optimizer = FlatOptimizer(actor.optimizer)
        assert isinstance(actor.log_std, torch.nn.Linear)
        self._body = Mlp(actor.latent_pi, self._optimizer.flat)
        self._mean = Mlp([actor.mu], self._optimizer.flat)
        self._log_std = Mlp([actor.log_std], self._optimizer.flat)

    def sample(
        self, observations: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, Callable[[np.ndarray, float], None]]:
        """Return actions, their log-probabilities, and a function that takes an optimiser step
        given the gradients of the actions and of every log-probability."""
        body = self._body.trace(observations)
        mean, raw_log_std = self._mean.trace(body[-1]), self._log_std.trace(body[-1])
        log_std = raw_log_std[-1].clip(LOG_STD_MIN, LOG_STD_MAX)
        noise = normal_noise(log_std.shape)
        offsets = noise * np.exp(log_std)
        # Near 1 the last bit of tanh decides the log-probability, so this one is torch's.
        actions = torch.from_numpy(mean[-1] + offsets).tanh().numpy()
        slopes = 1.0 - actions * actions
        log_probs = -0.5 * noise * noise - log_std - HALF_LOG_2PI - np.log(slopes + _EPSILON)

        def descend(action_gradient: np.ndarray, log_prob_gradient: float) -> None:
            squashing = 2 * log_prob_gradient * actions / (slopes + _EPSILON)
            to_mean = (action_gradient + squashing) * slopes
            to_log_std = (to_mean * offsets - log_prob_gradient) * (log_std == raw_log_std[-1])
            to_body = self._mean.backward(mean, to_mean, inputs=True)
            to_body += self._log_std.backward(raw_log_std, to_log_std, inputs=True)
            self._body.backward(body, to_body)
            self._optimizer.step()

        return actions, log_probs.sum(axis=1, keepdims=True), descend


class FastSAC(FastOffPolicy, SAC):
    def _setup_model(self) -> None:
        super()._setup_model()
        self._networks = SquashedActor(self.actor), Critics(self.critic, self.critic_target)

    def _explore(self, observations: np.ndarray) -> np.ndarray:
        actor, _ = self._networks
        return self._unscale(actor.sample(as_rows(observations))[0])

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        self._update_learning_rate([each for each in optimizers if each is not None])
        actor, critics = self._networks
        history: dict[str, list[float]] = defaultdict(list)
        for gradient_step in range(gradient_steps):
            batch = self._sample_batch(batch_size)
            observations = as_rows(batch.observations)
            next_observations = as_rows(batch.next_observations)

            actions, log_probs, descend = actor.sample(observations)
            log_prob = float(log_probs.mean())
            ent_coef = self._tune_ent_coef(log_prob, history)
            history["ent_coef"].append(ent_coef)

            next_actions, next_log_probs, _ = actor.sample(next_observations)
            next_values = critics.target_values(next_observations, next_actions)
            targets = batch.rewards + batch.discounts * (next_values - ent_coef * next_log_probs)
            history["critic_loss"].append(critics.fit(observations, batch.actions, targets, 0.5))

            value, action_gradient = critics.judge(observations, actions)
            history["actor_loss"].append(ent_coef * log_prob - value)
            descend(-action_gradient, ent_coef / batch_size)

            if gradient_step % self.target_update_interval == 0:
                critics.update_targets(self.tau)
        self._n_updates += gradient_steps
        self._record_update(**history)

    def _tune_ent_coef(self, log_prob: float, history: dict[str, list[float]]) -> float:
        """Take a step on the entropy coefficient if it is learned; return its value before."""
        if self.ent_coef_optimizer is None or self.log_ent_coef is None:
            return self.ent_coef_tensor.item()
        before = self.log_ent_coef.detach()
        ent_coef, gradient = before.exp().item(), -(log_prob + float(self.target_entropy))
        history["ent_coef_loss"].append(before.item() * gradient)
        self.log_ent_coef.grad = torch.full_like(before, gradient)
        self.ent_coef_optimizer.step()
        return ent_coef
