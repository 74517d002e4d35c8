"""QR-DQN's update, without autograd."""

import numpy as np
from sb3_contrib import QRDQN

from rlx.algorithms.cpu.old.dqn import QLearning
from rlx.algorithms.cpu.old.networks.quantiles import quantile_loss
from rlx.algorithms.cpu.old.networks.sequential import Sequential


class FastQRDQN(QLearning, QRDQN):
    """QR-DQN with a hand-written update: DQN with quantiles of each action's value."""

    def _make_networks(self) -> tuple[Sequential, Sequential]:
        policy, online, target = self.policy, self.quantile_net, self.quantile_net_target
        return (
            Sequential(policy, online, online.quantile_net, policy.optimizer),
            Sequential(policy, target, target.quantile_net),
        )

    def _by_action(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.reshape(len(outputs), self.n_quantiles, -1)

    def _loss(self, values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = quantile_loss(values, targets)
        return loss * self.n_quantiles, gradient * self.n_quantiles
