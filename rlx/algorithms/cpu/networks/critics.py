"""The Q networks of SAC and TD3 and their targets, without autograd."""

import numpy as np
from stable_baselines3.common.policies import ContinuousCritic

from rlx.algorithms.cpu.networks.dense import Mlp
from rlx.algorithms.cpu.networks.flat import FlatParameters
from rlx.algorithms.cpu.networks.optimizer import FlatOptimizer


class Critics:
    """An ensemble of Q networks, with its targets and its optimiser."""

    def __init__(self, critic: ContinuousCritic, target: ContinuousCritic) -> None:
        self._optimizer = FlatOptimizer(critic.optimizer)
        self._target_flat = FlatParameters(target.parameters())
        self._count = critic.n_critics
        layers = list(critic.q_networks[0].children())
        self._first = Mlp(layers, self._optimizer.flat)
        self._all = Mlp(layers, self._optimizer.flat, self._count)
        self._targets = Mlp(target.q_networks[0].children(), self._target_flat, self._count)

    def target_values(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the lowest of the target networks' values."""
        return self._targets(self._inputs(observations, actions)).min(axis=0)

    def fit(
        self, observations: np.ndarray, actions: np.ndarray, targets: np.ndarray, weight: float
    ) -> float:
        """Take a step on `weight` times the sum of the mean squared errors; return that loss."""
        trace = self._all.trace(self._inputs(observations, actions))
        errors = trace[-1] - targets
        self._all.backward(trace, errors * (2 * weight / len(targets)))
        self._optimizer.step()
        return weight * float(np.vdot(errors, errors)) / len(targets)

    def lowest(self, observations: np.ndarray, actions: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the mean of the networks' lowest value, and its gradient in the actions."""
        trace = self._all.trace(self._inputs(observations, actions))
        values = trace[-1]
        slopes = np.zeros_like(values)
        slopes[values.argmin(axis=0).ravel(), np.arange(len(actions))] = 1 / len(actions)
        gradient = self._all.backward(trace, slopes, weights=False, inputs=True).sum(axis=0)
        return float(values.min(axis=0).mean()), gradient[:, observations.shape[1] :]

    def first(self, observations: np.ndarray, actions: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the mean of the first network's value, and its gradient in the actions."""
        trace = self._first.trace(self._inputs(observations, actions)[0])
        slopes = np.full_like(trace[-1], 1 / len(actions))
        gradient = self._first.backward(trace, slopes, weights=False, inputs=True)
        return float(trace[-1].mean()), gradient[:, observations.shape[1] :]

    def update_targets(self, tau: float) -> None:
        """Move the target networks the fraction `tau` of the way to the trained ones."""
        self._target_flat.follow(self._optimizer.flat, tau)

    def _inputs(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        rows = np.concatenate([observations, actions], axis=1, dtype=np.float32)
        return rows[None].repeat(self._count, axis=0)
