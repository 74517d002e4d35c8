"""The forward and backward pass of SB3's ActorCriticPolicy, without autograd."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy

from rlx.algorithms.cpu.networks.convolutions import arrange_weights
from rlx.algorithms.cpu.networks.dense import Mlp
from rlx.algorithms.cpu.networks.distributions import Categorical, Gaussian
from rlx.algorithms.cpu.networks.extractors import make_extractor
from rlx.algorithms.cpu.networks.optimizer import FlatOptimizer


class Evaluation(NamedTuple):
    """What an actor-critic makes of a minibatch, and the way back to its weights."""

    values: np.ndarray
    log_probs: np.ndarray
    entropy: float
    # Takes the gradients of the three fields above, and stores those of the weights.
    backward: Callable[[np.ndarray, np.ndarray, float], None]


class ActorCritic:
    """An ActorCriticPolicy's networks on NumPy arrays.

    Shares its weights with the policy, so that each sees what the other changes.
    """

    def __init__(self, policy: ActorCriticPolicy) -> None:
        arrange_weights(policy)
        self.optimizer = FlatOptimizer(policy.optimizer)
        flat = self.optimizer.flat
        self.extractor = make_extractor(policy.features_extractor, flat)
        self.actor = Mlp([*policy.mlp_extractor.policy_net, policy.action_net], flat)
        self.critic = Mlp([*policy.mlp_extractor.value_net, policy.value_net], flat)
        self.distribution: Categorical | Gaussian = Categorical()
        if isinstance(policy.action_space, spaces.Box):
            self.distribution = Gaussian(
                flat.view(flat.values, policy.log_std).numpy(),
                flat.view(flat.gradient, policy.log_std).numpy(),
            )

    def predict_values(self, observations: np.ndarray) -> np.ndarray:
        """The critic's value of each observation."""
        return self.critic(self.extractor(observations)).ravel()

    def evaluate_actions(self, traced: tuple[np.ndarray, Any], actions: np.ndarray) -> Evaluation:
        """Evaluate a batch whose features came from the extractor's `trace`."""
        features, extraction = traced
        actor, critic = self.actor.trace(features), self.critic.trace(features)
        log_probs, entropy, to_outputs = self.distribution.evaluate(actor[-1], actions)

        def backward(values: np.ndarray, log_probs: np.ndarray, entropy: float) -> None:
            deeper = self.extractor.has_weights
            from_actor = self.actor.backward(actor, to_outputs(log_probs, entropy), inputs=deeper)
            from_critic = self.critic.backward(critic, values[:, None], inputs=deeper)
            if deeper:
                self.extractor.backward(extraction, from_actor + from_critic)

        return Evaluation(critic[-1].ravel(), log_probs, entropy, backward)
