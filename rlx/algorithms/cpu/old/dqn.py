"""DQN's update, without autograd."""

from typing import Any

import numpy as np
from stable_baselines3 import DQN

from rlx.algorithms.cpu.old.networks.observations import Observations
from rlx.algorithms.cpu.old.networks.sequential import Sequential
from rlx.algorithms.cpu.old.off_policy import FastOffPolicy


class QLearning(FastOffPolicy):
    """The update of DQN, whose methods about values QR-DQN overrides.

    Values are by (row, quantile, action), and DQN has one quantile.
    """

    # These come from the stock class.
    exploration_rate: float
    max_grad_norm: Any

    def _explore(self, observations: Observations) -> np.ndarray:
        if np.random.rand() < self.exploration_rate:
            return np.array([self.action_space.sample() for _ in range(self.n_envs)])
        return self._by_action(self._networks[0](observations)).sum(axis=1).argmax(axis=1)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._begin_update(self.policy.optimizer)
        online, target = self._networks
        losses = []
        for _ in range(gradient_steps):
            batch = self._sample_batch(batch_size)
            rows, taken = np.arange(len(batch.rewards)), batch.actions.ravel().astype(np.int64)
            next_values = self._by_action(target(batch.next_observations))
            best = next_values.sum(axis=1).argmax(axis=1)
            targets = batch.rewards + batch.discounts * next_values[rows, :, best]

            outputs, backward = online.trace(batch.observations)
            loss, slopes = self._loss(self._by_action(outputs)[rows, :, taken], targets)
            losses.append(loss)
            gradient = np.zeros_like(outputs)
            self._by_action(gradient)[rows, :, taken] = slopes
            backward(gradient)
            del backward  # Frees the activations before the next ones are made.
            online.optimizer.step(self.max_grad_norm)
        self._n_updates += gradient_steps
        self._record_update(loss=losses)

    def _by_action(self, outputs: np.ndarray) -> np.ndarray:
        return outputs[:, None]

    def _loss(self, values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        """The Huber loss and its gradient, which is the error up to 1."""
        errors = values - targets
        slopes = errors.clip(-1, 1)
        return float(np.vdot(slopes, errors - 0.5 * slopes)) / len(errors), slopes / len(errors)


class FastDQN(QLearning, DQN):
    """DQN with a hand-written update."""

    def _make_networks(self) -> tuple[Sequential, Sequential]:
        policy, online, target = self.policy, self.q_net, self.q_net_target
        return (
            Sequential(policy, online, online.q_net, policy.optimizer),
            Sequential(policy, target, target.q_net),
        )
