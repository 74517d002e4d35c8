"""The Q networks of SAC and TD3 and their targets, without autograd."""

from typing import Any

import numpy as np
from stable_baselines3.common.policies import ContinuousCritic

from rlx.agents.fast.dense import Mlp
from rlx.agents.fast.flat import FlatParameters
from rlx.agents.fast.optimizer import FlatOptimizer


class Critics:
    def __init__(self, critic: ContinuousCritic, target: ContinuousCritic) -> None:
        self._optimizer = FlatOptimizer(critic.optimizer)
        self._target_flat = FlatParameters(target.parameters())
        self._networks = [Mlp(q.children(), self._optimizer.flat) for q in critic.q_networks]
        self._targets = [Mlp(q.children(), self._target_flat) for q in target.q_networks]

    def target_values(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the lowest of the target networks' values."""
        inputs = _join(observations, actions)
        return np.minimum.reduce([target(inputs) for target in self._targets])

    def fit(
        self, observations: np.ndarray, actions: np.ndarray, targets: np.ndarray, weight: float
    ) -> float:
        """Take a step on `weight` times the sum of the mean squared errors; return that loss."""
        inputs, loss = _join(observations, actions), 0.0
        for network in self._networks:
            trace = network.trace(inputs)
            errors = trace[-1] - targets
            loss += weight * float(np.vdot(errors, errors)) / len(errors)
            network.backward(trace, errors * (2 * weight / len(errors)))
        self._optimizer.step()
        return loss

    def judge(
        self, observations: np.ndarray, actions: np.ndarray, count: int | None = None
    ) -> tuple[float, np.ndarray]:
        """Return the mean of the lowest value of the first `count` networks (default: all), and
        its gradient with respect to the actions."""
        inputs = _join(observations, actions)
        traces = [network.trace(inputs) for network in self._networks[:count]]
        values = np.concatenate([trace[-1] for trace in traces], axis=1)
        lowest = values.argmin(axis=1)
        gradient = np.empty_like(inputs)
        # A sample's gradient flows through one network only, so the others can skip it.
        for index, trace in enumerate(traces):
            rows: Any = np.flatnonzero(lowest == index) if len(traces) > 1 else slice(None)
            own = [activations[rows] for activations in trace]
            slope = np.full_like(own[-1], 1 / len(inputs))
            gradient[rows] = self._networks[index].backward(own, slope, weights=False, inputs=True)
        return float(values.min(axis=1).mean()), gradient[:, observations.shape[1] :]

    def update_targets(self, tau: float) -> None:
        self._target_flat.follow(self._optimizer.flat, tau)


def _join(observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
    return np.concatenate([observations, actions], axis=1, dtype=np.float32)
