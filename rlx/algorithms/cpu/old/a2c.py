"""A2C's update, without autograd."""

from typing import Any

import numpy as np
from stable_baselines3 import A2C

from rlx.algorithms.cpu.old.networks.extractors import Stream
from rlx.algorithms.cpu.old.on_policy import ALONE, FastOnPolicy, standardize
from rlx.distributed.group import ProcessGroup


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

    def train(self, strategy: ProcessGroup = ALONE) -> None:
        losses = self._backward(strategy)
        self._step(strategy)
        self._record_update(**losses)

    def store_gradient(self) -> None:
        """The update but for its step: the gradient is left in the parameters' `grad`."""
        self._record_update(**self._backward(ALONE))

    def _backward(self, strategy: ProcessGroup) -> dict[str, float]:
        self._begin_update()
        advantages = self.rollout_buffer.advantages.ravel()
        count = len(advantages)
        if self.normalize_advantage:
            advantages = standardize(advantages, count, strategy)

        traced = vars(self).pop("_activations", None)
        if traced is None or self.rollout_buffer.generator_ready:
            traced = self._network.extractor.trace(self._observations())
        actions = self.rollout_buffer.actions.reshape(count, -1)
        values, log_probs, entropy, backward = self._network.evaluate_actions(traced, actions, None)
        errors = values - self.rollout_buffer.returns.ravel()
        backward(errors * (2 * self.vf_coef / count), advantages / -count, -self.ent_coef)

        self._n_updates += 1
        return {
            "entropy_loss": -entropy,
            "policy_loss": -float(np.dot(advantages, log_probs)) / count,
            "value_loss": float(np.dot(errors, errors)) / count,
        }
