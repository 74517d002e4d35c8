"""The Q networks of SAC, TD3 and TQC and their targets, without autograd."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlx.algorithms.cpu.old.networks.dense import Mlp, Trace
from rlx.algorithms.cpu.old.networks.extractors import Network
from rlx.algorithms.cpu.old.networks.observations import Observations

# Takes values and their targets, and gives the loss and its gradient in the values.
Loss = Callable[[np.ndarray, np.ndarray], tuple[float, np.ndarray]]


class Critics(Network):
    """An ensemble of Q networks and its targets. Their values are by (critic, row, quantile)."""

    def __init__(self, policy: Any) -> None:
        super().__init__(policy, policy.critic, policy.critic.optimizer)
        self._target = Network(policy, policy.critic_target)
        self._first = Mlp(self.flat, policy.critic.q_networks[0])
        self._all = Mlp(self.flat, *policy.critic.q_networks)
        self._targets = Mlp(self._target.flat, *policy.critic_target.q_networks)

    def target_values(self, observations: Observations, actions: np.ndarray) -> np.ndarray:
        """The target networks' values."""
        return _trace(self._targets, self._target.extractor(observations), actions)[1]

    def fit(
        self, observations: Observations, actions: np.ndarray, targets: np.ndarray, loss: Loss
    ) -> float:
        """Take a step on the loss, and return it."""
        features, extraction = self.extractor.trace(observations)
        trace, values = _trace(self._all, features, actions)
        result, gradient = loss(values, targets)
        gradient = self._all.backward(trace, gradient, inputs=self.extractor.has_weights)
        if self.extractor.has_weights:
            self.extractor.backward(extraction, gradient[:, : features.shape[1]])
        self.optimizer.step()
        return result

    def lowest(self, observations: Observations, actions: np.ndarray) -> tuple[float, np.ndarray]:
        """The mean of the networks' lowest value, and its gradient in the actions."""
        trace, values = _trace(self._all, self.extractor(observations), actions)
        is_lowest = values.argmin(axis=0) == np.arange(len(values))[:, None, None]
        slopes = is_lowest * np.float32(1 / len(actions))
        return _ascent(self._all, trace, values, slopes, actions)

    def mean(
        self, observations: Observations, actions: np.ndarray, *, only_first: bool = False
    ) -> tuple[float, np.ndarray]:
        """The mean of the values of all networks, or of the first, and its gradient likewise."""
        networks = self._first if only_first else self._all
        trace, values = _trace(networks, self.extractor(observations), actions)
        return _ascent(networks, trace, values, np.full_like(values, 1 / values.size), actions)

    def update_targets(self, tau: float) -> None:
        """Move the target networks the fraction `tau` of the way to the trained ones."""
        self._target.flat.follow(self.flat, tau)


def squared_errors(values: np.ndarray, targets: np.ndarray, weight: float = 1.0) -> Any:
    """The `Loss` that is `weight` times the sum of the critics' mean squared errors."""
    errors, weight = values - targets, weight / len(targets)
    return weight * float(np.vdot(errors, errors)), errors * (2 * weight)


def _trace(networks: Mlp, features: np.ndarray, actions: np.ndarray) -> tuple[Trace, np.ndarray]:
    trace = networks.trace(np.concatenate([features, actions], axis=1, dtype=np.float32))
    return trace, trace.outputs if trace.outputs.ndim == 3 else trace.outputs[None]


def _ascent(
    networks: Mlp, trace: Trace, values: np.ndarray, slopes: np.ndarray, actions: np.ndarray
) -> tuple[float, np.ndarray]:
    gradient = networks.backward(trace, slopes, weights=False, inputs=True)
    return float(np.vdot(values, slopes)), gradient[:, -actions.shape[1] :]
