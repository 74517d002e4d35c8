"""The forward and backward pass of the policy of A2C and PPO, without autograd."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common import distributions as sb3

from rlx.algorithms.cpu.old.networks import distributions
from rlx.algorithms.cpu.old.networks.dense import Mlp
from rlx.algorithms.cpu.old.networks.extractors import Network
from rlx.algorithms.cpu.old.networks.observations import Observations


class Evaluation(NamedTuple):
    """What an actor-critic makes of a minibatch, and the way back to its weights."""

    values: np.ndarray
    log_probs: np.ndarray
    entropy: float
    # Takes the gradients of the three fields above, and stores those of the weights.
    backward: Callable[[np.ndarray, np.ndarray, float], None]


class ActorCritic(Network):
    """The networks of an actor-critic policy, maskable or not, on NumPy arrays.

    Shares its weights with the policy, so that each sees what the other changes.
    """

    def __init__(self, policy: Any) -> None:
        super().__init__(policy, policy, policy.optimizer)
        layers = [*policy.mlp_extractor.policy_net, policy.action_net]
        # With callbacks each step is evaluated on its own, which must change no result.
        self.actor, self._acting = Mlp(self.flat, layers), Mlp(self.flat, layers, acts=True)
        self.critic = Mlp(self.flat, [*policy.mlp_extractor.value_net, policy.value_net])
        self.distribution = self._distribution(policy)

    def act(self, features: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Draw an action for each row."""
        return self.distribution.sample(self._acting.trace(features), masks)

    def resample_noise(self, n_envs: int) -> None:
        """Draw new exploration matrices, if the policy uses gSDE."""
        if isinstance(self.distribution, distributions.StateDependentGaussian):
            self.distribution.matrices.resample(n_envs)

    def predict_values(self, observations: Observations) -> np.ndarray:
        """The critic's value of each observation."""
        return self.critic(self.extractor(observations)).ravel()

    def evaluate_actions(
        self, traced: tuple[np.ndarray, Any], actions: np.ndarray, masks: np.ndarray | None
    ) -> Evaluation:
        """Evaluate a batch whose features came from the extractor's `trace`."""
        features, extraction = traced
        actor, critic = self.actor.trace(features), self.critic.trace(features)
        log_probs, entropy, to_outputs = self.distribution.evaluate(actor, actions, masks)

        def backward(values: np.ndarray, log_probs: np.ndarray, entropy: float) -> None:
            deeper = self.extractor.has_weights
            from_actor = self.actor.backward(actor, to_outputs(log_probs, entropy), inputs=deeper)
            from_critic = self.critic.backward(critic, values[:, None], inputs=deeper)
            if deeper:
                self.extractor.backward(extraction, from_actor + from_critic)

        return Evaluation(critic.outputs.ravel(), log_probs, entropy, backward)

    def _distribution(self, policy: Any) -> distributions.Distribution:
        stock = policy.action_dist
        if isinstance(stock, sb3.DiagGaussianDistribution):
            return distributions.Gaussian(*self.flat.arrays(policy.log_std))
        if isinstance(stock, sb3.StateDependentNoiseDistribution):
            matrices = distributions.ExplorationMatrices(stock, *self.flat.arrays(policy.log_std))
            return distributions.StateDependentGaussian(matrices)
        if isinstance(stock, sb3.BernoulliDistribution):
            return distributions.Bernoulli()
        is_several = hasattr(stock, "action_dims")
        return distributions.Categorical(stock.action_dims if is_several else [stock.action_dim])
