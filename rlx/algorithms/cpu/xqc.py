"""The update of XQC, without autograd. `rlx/agents/xqc.py` is the same in torch."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import nn

from rlx.agents.xqc import XQC, XQCPolicy
from rlx.algorithms.cpu.networks import categorical
from rlx.algorithms.cpu.networks.batch_norm import BatchNormMlp, BatchNormPass, WeightNormalizer
from rlx.algorithms.cpu.networks.dense import Mlp, MlpPass
from rlx.algorithms.cpu.networks.extractors import Extractor, FlattenExtractor, Observations
from rlx.algorithms.cpu.networks.parameters import FlatParameters
from rlx.algorithms.cpu.networks.policies import GaussianHead, Network
from rlx.algorithms.cpu.off_policy import FastOffPolicyAgent, History
from rlx.algorithms.cpu.replay_sampler import Minibatch
from rlx.algorithms.cpu.sac import EntropyCoefficient
from rlx.distributed.group import SINGLE_PROCESS, ProcessGroup


class FastXQCAgent(FastOffPolicyAgent):
    """XQC (Palenicek et al., 2025). `alpha` is the entropy coefficient, `ent_coef`."""

    model: XQC

    def __init__(self, model: XQC, group: ProcessGroup = SINGLE_PROCESS) -> None:
        super().__init__(model, group)
        policy = model.policy
        self.actor, self.alpha = _Actor(policy), EntropyCoefficient(model)
        self.trained = Network(policy, policy.critic, policy.critic.optimizer)
        self.target = Network(policy, policy.critic_target)
        self.critics = [_Critic(self.trained.flat, q) for q in policy.critic.q_networks]
        self.target_critics = [
            _Critic(self.target.flat, q) for q in policy.critic_target.q_networks
        ]
        self.networks = [self.actor, self.trained, self.target]
        self.optimizers = [self.actor.optimizer, self.trained.optimizer, *self.alpha.optimizers]
        self._normalize_critics = WeightNormalizer(self.trained.flat, policy.critic.q_networks)
        self._atoms = policy.support.atoms.numpy()

    @staticmethod
    def unsupported_option(extractor: type[Extractor], options: Mapping[str, Any]) -> str | None:
        if extractor is not FlattenExtractor:
            return "XQC with a features extractor"
        if options.get("activation_fn", nn.ReLU) is not nn.ReLU:
            return "XQC with this activation"
        return None

    def explore(self, observations: Observations) -> np.ndarray:
        return self.actor.act(self.actor.extractor(observations))

    def fast_update(self, gradient_steps: int, batch_size: int) -> History:
        history: History = defaultdict(list)
        for _ in range(gradient_steps):
            batch, alpha = self.sample_minibatch(batch_size), self.alpha.value()
            features = self.actor.extractor(batch.observations)
            history["ent_coef"].append(alpha)
            history["critic_loss"].append(self._update_critics(batch, features, alpha))
            if self.n_updates % self.model.policy_delay == 0:
                actor_loss, mean_log_prob = self._update_actor(features, alpha)
                history["actor_loss"].append(actor_loss)
                self.alpha.update(mean_log_prob, history)
            self.target.flat.polyak_update(self.trained.flat, self.model.tau)
            self.n_updates += 1
        return history

    def end_training(self) -> None:
        """Do nothing: XQC's own update leaves its networks in evaluation mode."""

    def _update_critics(self, batch: Minibatch, features: np.ndarray, alpha: float) -> float:
        size, atoms = len(features), self._atoms
        rewards = batch.rewards / self.model.policy.support.fit_reward_scale(self.model)
        next_features = self.actor.extractor(batch.next_observations)
        next_actions, next_log_probs, _ = self.actor.sample(next_features, is_training=False)
        # The first rows are for (s, a), and the others for (s', a').
        joint = np.block(
            [[features, batch.actions.reshape(size, -1)], [next_features, next_actions]]
        )

        next_logits = [
            q.forward(joint, slice(size, None), is_training=True) for q in self.target_critics
        ]
        probabilities, next_q = categorical.softmax_and_mean(np.stack(next_logits), atoms)
        lowest = probabilities[next_q.argmin(axis=0), np.arange(size)]
        soft_rewards = rewards - batch.discounts * alpha * next_log_probs
        targets = categorical.project(lowest, atoms, soft_rewards, batch.discounts)

        loss = 0.0
        for critic in self.critics:
            logits = critic.forward(joint, slice(size), is_training=True)
            losses, logit_grad = categorical.cross_entropy(logits, targets)
            critic.backward(logit_grad / size)
            loss += float(losses.sum()) / size
        self.trained.optimizer.step()
        self._normalize_critics()
        return loss

    def _update_actor(self, features: np.ndarray, alpha: float) -> tuple[float, float]:
        size, atoms = len(features), self._atoms
        actions, log_probs, actor_backward = self.actor.sample(features, is_training=True)
        inputs = np.hstack([features, actions])
        logits = [critic.forward(inputs, slice(size), is_training=False) for critic in self.critics]
        probabilities, q_values = categorical.softmax_and_mean(np.stack(logits), atoms)

        # Only the lowest critic of each sample has a gradient.
        is_lowest = np.arange(len(self.critics))[:, None] == q_values.argmin(axis=0)
        q_grad = is_lowest * np.float32(-1 / size)
        logit_grad = probabilities * (atoms - q_values[..., None]) * q_grad[..., None]
        input_grads = [q.backward(grad) for q, grad in zip(self.critics, logit_grad, strict=True)]
        actor_backward(np.sum(input_grads, axis=0)[:, features.shape[1] :], alpha / size)
        self.actor.optimizer.step()
        self.actor.normalize_weights()
        mean_log_prob = float(log_probs.sum()) / size
        return alpha * mean_log_prob + float(np.vdot(q_values, q_grad)), mean_log_prob


class _Actor(Network):
    """SAC's head on batch-normalised layers."""

    def __init__(self, policy: XQCPolicy) -> None:
        super().__init__(policy, policy.actor, policy.actor.optimizer)
        self._body = BatchNormMlp(self.flat, policy.actor.latent_pi)
        self._head = GaussianHead(policy, self.flat)
        self.normalize_weights = WeightNormalizer(self.flat, policy.actor.latent_pi)

    def act(self, features: np.ndarray) -> np.ndarray:
        """Draw one action for each row."""
        return self._head.act(self._body.forward(features, is_training=False).outputs)

    def sample(
        self, features: np.ndarray, *, is_training: bool
    ) -> tuple[np.ndarray, np.ndarray, Callable[[np.ndarray, float], None]]:
        """Return actions, their log-probabilities, and the function that takes their gradients."""
        body = self._body.forward(features, is_training=is_training)
        actions, log_probs, head_backward = self._head.sample(body.outputs, len(features))

        def backward(action_grad: np.ndarray, log_prob_grad: float) -> None:
            self._body.backward(body, head_backward(action_grad, log_prob_grad))

        return actions, log_probs, backward


class _Critic:
    """One Q network."""

    _passes: tuple[BatchNormPass, MlpPass]  # of the last batch

    def __init__(self, flat: FlatParameters, network: nn.Module) -> None:
        *body, head = network.children()
        self._body, self._head = BatchNormMlp(flat, body), Mlp(flat, [head])

    def forward(self, inputs: np.ndarray, rows: slice, *, is_training: bool) -> np.ndarray:
        """Return the logits of some rows. In training, all rows count in the statistics."""
        body = self._body.forward(inputs, is_training=is_training)
        self._passes = body, self._head.forward(body.outputs[rows])
        return self._passes[1].outputs

    def backward(self, logit_grad: np.ndarray) -> np.ndarray:
        """Return the inputs' gradient, given that of the first rows' logits.

        After a pass in training, this also stores the gradients of the weights.
        """
        body, head = self._passes
        grad = self._head.backward(
            head, logit_grad, weight_grads=body.was_training, input_grad=True
        )
        return self._body.backward(body, grad)
