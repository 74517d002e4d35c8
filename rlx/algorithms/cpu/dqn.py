"""The updates of DQN and QR-DQN, without autograd."""

from typing import Any

import numpy as np
from stable_baselines3 import DQN

from rlx.agents.prioritized_replay import PrioritizedReplayBuffer
from rlx.algorithms.cpu.networks.extractors import Observations
from rlx.algorithms.cpu.networks.policies import FeedForward
from rlx.algorithms.cpu.off_policy import (
    FastOffPolicyAgent,
    History,
    huber_loss,
    quantile_huber_loss,
)
from rlx.distributed.group import SINGLE_PROCESS, ProcessGroup


class FastDQNAgent(FastOffPolicyAgent):
    """Deep Q-Network (Mnih et al., 2015).

    Q values have the shape (sample, quantile, action), so that QR-DQN can share this update. DQN
    has one quantile. SB3 itself copies the weights to the target network, during the rollout.
    """

    model: DQN
    # SB3's attribute for the Q network. That network has its dense layers under the same name.
    network_name = "q_net"

    def __init__(self, model: DQN, group: ProcessGroup = SINGLE_PROCESS) -> None:
        super().__init__(model, group)
        policy, name = model.policy, self.network_name
        online, target = getattr(policy, name), getattr(policy, f"{name}_target")
        self.q_net = FeedForward(policy, online, getattr(online, name), policy.optimizer)
        self.target_net = FeedForward(policy, target, getattr(target, name))
        self.networks, self.optimizers = [self.q_net, self.target_net], [self.q_net.optimizer]

    def explore(self, observations: Observations) -> np.ndarray:
        if np.random.rand() < self.model.exploration_rate:
            return random_actions(self.model)
        return _greedy_actions(self._q_values(self.q_net(observations)))

    def fast_update(self, gradient_steps: int, batch_size: int) -> History:
        losses, buffer = [], self.replay_buffer
        prioritized = buffer if isinstance(buffer, PrioritizedReplayBuffer) else None
        batch: Any
        for _ in range(gradient_steps):
            if prioritized:
                indices, batch = prioritized.sample_by_priority(batch_size, self.model)
            else:
                batch = self.sample_minibatch(batch_size)
            rows, actions = np.arange(len(batch.rewards)), batch.actions.ravel().astype(np.int64)

            # target = r + gamma * max over a' of Q_target(s', a')
            next_q = self._q_values(self.target_net(batch.next_observations))
            targets = batch.rewards + batch.discounts * next_q[rows, :, _greedy_actions(next_q)]

            # Only the Q values of the actions that were taken have a gradient.
            outputs, backward = self.q_net.forward(batch.observations)
            q_values = self._q_values(outputs)[rows, :, actions]
            loss, q_grad = self._loss(q_values, targets)
            losses.append(loss)
            if prioritized:
                q_grad *= batch.weights
                prioritized.update_priorities(indices, (targets - q_values).mean(axis=1))
            output_grad = np.zeros_like(outputs)
            self._q_values(output_grad)[rows, :, actions] = q_grad
            backward(output_grad)
            del backward  # Free the activations before the next ones are allocated.
            self.q_net.optimizer.step(self.model.max_grad_norm)
        self.n_updates += gradient_steps
        return {"loss": losses}

    def _q_values(self, outputs: np.ndarray) -> np.ndarray:
        """View a network's outputs as (sample, quantile, action)."""
        return outputs[:, None]

    def _loss(self, q_values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        return huber_loss(q_values, targets)


class FastQRDQNAgent(FastDQNAgent):
    """Quantile Regression DQN (Dabney et al., 2018), which learns quantiles of each return."""

    model: Any  # sb3-contrib's QRDQN, which is no subclass of DQN
    network_name = "quantile_net"

    def _q_values(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.reshape(len(outputs), self.model.n_quantiles, -1)

    def _loss(self, q_values: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
        # QR-DQN sums over the quantiles, where the loss takes their mean.
        loss, grad = quantile_huber_loss(q_values, targets)
        return loss * self.model.n_quantiles, grad * self.model.n_quantiles


def random_actions(model: DQN) -> np.ndarray:
    """Return a random action for each environment, from the generator that SB3 draws from."""
    return np.array([model.action_space.sample() for _ in range(model.n_envs)])


def _greedy_actions(q_values: np.ndarray) -> np.ndarray:
    return q_values.sum(axis=1).argmax(axis=1)
