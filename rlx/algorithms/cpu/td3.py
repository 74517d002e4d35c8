"""The update of TD3 and DDPG, without autograd."""

from collections import defaultdict

import numpy as np
from stable_baselines3 import TD3

from rlx.algorithms.cpu.networks.distributions import Noise
from rlx.algorithms.cpu.networks.extractors import Observations
from rlx.algorithms.cpu.networks.policies import Critics, FeedForward
from rlx.algorithms.cpu.off_policy import (
    FastOffPolicyAgent,
    History,
    clipped_double_q_targets,
    copy_batch_norm_stats,
    lowest_q_loss,
    mse_loss,
)
from rlx.distributed.group import SINGLE_PROCESS, ProcessGroup


class FastTD3Agent(FastOffPolicyAgent):
    """Twin Delayed DDPG (Fujimoto et al., 2018).

    SB3 defines DDPG as TD3 with one critic, no delay and no target noise, so this trains it too.
    """

    model: TD3

    def __init__(self, model: TD3, group: ProcessGroup = SINGLE_PROCESS) -> None:
        super().__init__(model, group)
        policy, actor, target = model.policy, model.actor, model.actor_target
        self.actor = FeedForward(policy, actor, actor.mu, actor.optimizer)
        self.target_actor = FeedForward(policy, target, target.mu)
        self.critics = Critics(policy)
        self.networks = [self.actor, self.target_actor, self.critics, self.critics.target]
        self.optimizers = [self.actor.optimizer, self.critics.optimizer]
        self._noise = Noise()

    def explore(self, observations: Observations) -> np.ndarray:
        return self.actor(observations).copy()

    def fast_update(self, gradient_steps: int, batch_size: int) -> History:
        model, actor, critics = self.model, self.actor, self.critics
        history: History = defaultdict(list)
        for _ in range(gradient_steps):
            self.n_updates += 1
            batch = self.sample_minibatch(batch_size)

            # The critics learn r + gamma * min Q_target(s', pi_target(s') + clipped noise).
            noise = self._noise(batch.actions.shape) * model.target_policy_noise
            noise = noise.clip(-model.target_noise_clip, model.target_noise_clip)
            next_actions = (self.target_actor(batch.next_observations) + noise).clip(-1, 1)
            next_q = critics.target_values(batch.next_observations, next_actions)
            targets = clipped_double_q_targets(next_q, batch)
            q_values, backward = critics.forward(batch.observations, batch.actions)
            critic_loss, q_grad = mse_loss(q_values, targets)
            history["critic_loss"].append(critic_loss)
            backward(q_grad)
            del backward  # Free the activations before the next ones are allocated.
            critics.optimizer.step()

            if self.n_updates % model.policy_delay == 0:
                # The actor maximises the first critic's Q(s, pi(s)).
                actions, actor_backward = actor.forward(batch.observations)
                q_values, backward_to_actions = critics.forward_for_actor(
                    batch.observations, actions, only_first=True
                )
                actor_loss, q_grad = lowest_q_loss(q_values)
                history["actor_loss"].append(actor_loss)
                actor_backward(backward_to_actions(q_grad))
                actor.optimizer.step()
                self._update_targets()
        return history

    def _update_targets(self) -> None:
        model = self.model
        self.critics.update_targets(model.tau)
        self.target_actor.flat.polyak_update(self.actor.flat, model.tau)
        copy_batch_norm_stats(model.critic_batch_norm_stats, model.critic_batch_norm_stats_target)
        copy_batch_norm_stats(model.actor_batch_norm_stats, model.actor_batch_norm_stats_target)
