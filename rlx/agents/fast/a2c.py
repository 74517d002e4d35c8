"""A2C's update, without autograd."""

import numpy as np
from stable_baselines3 import A2C

from rlx.agents.fast.on_policy import FastOnPolicy, standardize


class FastA2C(FastOnPolicy, A2C):
    def train(self) -> None:
        self._update_learning_rate(self.policy.optimizer)
        advantages = self.rollout_buffer.advantages.ravel()
        if self.normalize_advantage:
            advantages = standardize(advantages)
        count = len(advantages)

        values, log_probs, entropy, backward = self._network.evaluate_actions(*self._rollout())
        errors = values - self.rollout_buffer.returns.ravel()
        backward(errors * (2 * self.vf_coef / count), advantages / -count, -self.ent_coef)
        self._network.optimizer.step(self.max_grad_norm)

        self._n_updates += 1
        self._record_update(
            entropy_loss=-entropy,
            policy_loss=-float(np.dot(advantages, log_probs)) / count,
            value_loss=float(np.dot(errors, errors)) / count,
        )
