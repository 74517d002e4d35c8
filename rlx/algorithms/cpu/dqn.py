"""DQN's update, without autograd."""

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.dqn.policies import QNetwork

from rlx.algorithms.cpu.networks.convolutions import arrange_weights
from rlx.algorithms.cpu.networks.dense import Mlp
from rlx.algorithms.cpu.networks.extractors import make_extractor
from rlx.algorithms.cpu.networks.flat import FlatParameters
from rlx.algorithms.cpu.networks.optimizer import FlatOptimizer
from rlx.algorithms.cpu.off_policy import FastOffPolicy


class _Values:
    """The value of each action."""

    def __init__(self, network: QNetwork, flat: FlatParameters) -> None:
        self.extractor = make_extractor(network.features_extractor, flat)
        self.head = Mlp(network.q_net, flat)

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        return self.head(self.extractor(observations))


class FastDQN(FastOffPolicy, DQN):
    """DQN with a hand-written update."""

    def _setup_model(self) -> None:
        super()._setup_model()
        arrange_weights(self.policy)
        optimizer = FlatOptimizer(self.policy.optimizer)
        target = _Values(self.q_net_target, FlatParameters(self.q_net_target.parameters()))
        self._networks = _Values(self.q_net, optimizer.flat), target, optimizer

    def _explore(self, observations: np.ndarray) -> np.ndarray:
        if np.random.rand() < self.exploration_rate:
            return np.array([self.action_space.sample() for _ in observations])
        online, _, _ = self._networks
        return online(observations).argmax(axis=1)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._update_learning_rate(self.policy.optimizer)
        online, target, optimizer = self._networks
        losses = []
        for _ in range(gradient_steps):
            batch = self._sample_batch(batch_size)
            next_values = target(batch.next_observations).max(axis=1, keepdims=True)
            targets = (batch.rewards + batch.discounts * next_values).ravel()

            extractor = online.extractor
            features, extraction = extractor.trace(batch.observations)
            trace = online.head.trace(features)
            taken = np.arange(batch_size), batch.actions.ravel()
            errors = trace[-1][taken] - targets
            # The Huber loss: its slope is the error, up to 1.
            slopes = errors.clip(-1, 1)
            losses.append(float(np.dot(slopes, errors - 0.5 * slopes)) / batch_size)

            gradient = np.zeros_like(trace[-1])
            gradient[taken] = slopes / batch_size
            gradient = online.head.backward(trace, gradient, inputs=extractor.has_weights)
            extractor.backward(extraction, gradient)
            optimizer.step(self.max_grad_norm)
        self._n_updates += gradient_steps
        self._record_update(loss=losses)
