"""A2C's update, without autograd."""

import numpy as np
import torch
from stable_baselines3 import A2C

from rlx.algorithms.cpu.networks.convolutions import CnnStream, Forward
from rlx.algorithms.cpu.networks.extractors import Stream
from rlx.algorithms.cpu.on_policy import FastOnPolicyAgent
from rlx.distributed.gradients import flat_gradient


class FastA2CAgent(FastOnPolicyAgent):
    """Advantage Actor-Critic (Mnih et al., 2016): one gradient step on each rollout."""

    model: A2C

    # The update starts from the weights that acted, so it can reuse the rollout's convolutions.
    _rollout_features: Forward | None = None

    def on_short_rollout(self, stream: Stream) -> None:
        if isinstance(stream, CnnStream):
            self._rollout_features = stream.forward_so_far()

    def fast_update(self) -> dict[str, float]:
        if self.has_callbacks:
            # SB3 shuffles A2C's single batch, with a generator that callbacks draw from too.
            np.random.shuffle([0] * (self.model.n_steps * self.model.n_envs))
        metrics = self._backpropagate()
        self.optimizer_step()
        return metrics

    def compute_gradient(self) -> torch.Tensor:
        with self._learning():
            self.begin_update()
            self.end_update(self._backpropagate())
        return flat_gradient(self.model)

    def step_with(self, gradient: torch.Tensor) -> None:
        self.network.optimizer.load_gradient(gradient)
        self.optimizer_step()

    def _backpropagate(self) -> dict[str, float]:
        """Store the gradient of the loss, and return the loss's three terms.

        loss = -mean(advantage * log_prob) + vf_coef * mean((value - return)^2) - ent_coef * entropy
        """
        model, buffer = self.model, self.model.rollout_buffer
        advantages = buffer.advantages.ravel()
        batch_size = len(advantages)
        if model.normalize_advantage:
            advantages = self.normalize_advantages(advantages, batch_size)

        features, self._rollout_features = self._rollout_features, None
        if features is None or buffer.generator_ready:
            features = self.network.extractor.forward(self.stored_observations())
        actions = buffer.actions.reshape(batch_size, -1)
        values, log_probs, entropy, backward = self.network.evaluate_actions(
            features, actions, None
        )
        errors = values - buffer.returns.ravel()

        value_grad = errors * (2 * model.vf_coef / batch_size)
        backward(value_grad, advantages / -batch_size, -model.ent_coef)
        self.n_updates += 1
        return {
            "entropy_loss": -entropy,
            "policy_loss": -float(np.dot(advantages, log_probs)) / batch_size,
            "value_loss": float(np.dot(errors, errors)) / batch_size,
        }
