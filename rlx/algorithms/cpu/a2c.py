"""A2C's update, without autograd."""

from typing import Any

import numpy as np
from stable_baselines3 import A2C

from rlx.algorithms.cpu.networks.extractors import Stream
from rlx.algorithms.cpu.on_policy import FastOnPolicy, standardize


class FastA2C(FastOnPolicy, A2C):
    """A2C with a hand-written update."""

    # The one update starts from the weights that acted, so their forward pass is not repeated.
    _activations: tuple[np.ndarray, Any] | None = None

    def _keep_activations(self, stream: Stream) -> None:
        self._activations = stream.trace()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_activations"]

    def set_parameters(self, *arguments: Any, **options: Any) -> None:
        self._activations = None
        super().set_parameters(*arguments, **options)

    def train(self) -> None:
        self._update_learning_rate(self.policy.optimizer)
        advantages = self.rollout_buffer.advantages.ravel()
        if self.normalize_advantage:
            advantages = standardize(advantages)
        count = len(advantages)

        traced, self._activations = self._activations, None
        if traced is None or self.rollout_buffer.generator_ready:
            traced = self._network.extractor.trace(self._observations())
        actions = self.rollout_buffer.actions.reshape(count, -1)
        values, log_probs, entropy, backward = self._network.evaluate_actions(traced, actions)
        errors = values - self.rollout_buffer.returns.ravel()
        backward(errors * (2 * self.vf_coef / count), advantages / -count, -self.ent_coef)
        self._network.optimizer.step(self.max_grad_norm)

        self._n_updates += 1
        self._record_update(
            entropy_loss=-entropy,
            policy_loss=-float(np.dot(advantages, log_probs)) / count,
            value_loss=float(np.dot(errors, errors)) / count,
        )
