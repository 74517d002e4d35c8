"""TD3's update, without autograd."""

import numpy as np
from stable_baselines3 import DDPG, TD3

from rlx.algorithms.cpu.old.networks.critics import Critics, squared_errors
from rlx.algorithms.cpu.old.networks.distributions import Noise
from rlx.algorithms.cpu.old.networks.observations import Observations
from rlx.algorithms.cpu.old.networks.sequential import Sequential
from rlx.algorithms.cpu.old.off_policy import FastOffPolicy, copy_statistics


class FastTD3(FastOffPolicy, TD3):
    """TD3 with a hand-written update."""

    def _make_networks(self) -> tuple[Sequential, Sequential, Critics, Noise]:
        policy, actor, target = self.policy, self.actor, self.actor_target
        return (
            Sequential(policy, actor, actor.mu, actor.optimizer),
            Sequential(policy, target, target.mu),
            Critics(policy),
            Noise(),
        )

    def _explore(self, observations: Observations) -> np.ndarray:
        return self._networks[0](observations).copy()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        self._begin_update(self.actor.optimizer, self.critic.optimizer)
        actor, target, critics, normal_noise = self._networks
        actor_losses, critic_losses = [], []
        for _ in range(gradient_steps):
            self._n_updates += 1
            observations, actions, following, rewards, discounts = self._sample_batch(batch_size)
            noise = normal_noise(actions.shape) * self.target_policy_noise
            noise = noise.clip(-self.target_noise_clip, self.target_noise_clip)
            next_values = critics.target_values(following, (target(following) + noise).clip(-1, 1))
            targets = rewards + discounts * np.minimum.reduce(next_values)
            critic_losses.append(critics.fit(observations, actions, targets, squared_errors))

            if self._n_updates % self.policy_delay == 0:
                actions, backward = actor.trace(observations)
                value, action_gradient = critics.mean(observations, actions, only_first=True)
                actor_losses.append(-value)
                backward(-action_gradient)
                actor.optimizer.step()
                critics.update_targets(self.tau)
                target.flat.follow(actor.flat, self.tau)
                copy_statistics(self.critic_batch_norm_stats, self.critic_batch_norm_stats_target)
                copy_statistics(self.actor_batch_norm_stats, self.actor_batch_norm_stats_target)
        self._record_update(actor_loss=actor_losses, critic_loss=critic_losses)


class FastDDPG(FastTD3, DDPG):
    """DDPG, which SB3 defines as TD3 with one critic, no delay and no target noise."""
