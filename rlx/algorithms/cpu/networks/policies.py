"""The networks of SB3's policies, on NumPy arrays. Each shares its weights with SB3's module."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common import distributions as sb3
from stable_baselines3.common.policies import ActorCriticPolicy, BaseModel
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import NatureCNN
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn
from torch.optim import Optimizer

from rlx.agents.networks import DataEfficientCNN
from rlx.algorithms.cpu.networks import distributions, kernels
from rlx.algorithms.cpu.networks.convolutions import CnnExtractor, Forward, reorder_weights
from rlx.algorithms.cpu.networks.dense import Mlp, MlpPass, as_floats
from rlx.algorithms.cpu.networks.distributions import HALF_LOG_2PI, Noise, StateDependentNoise
from rlx.algorithms.cpu.networks.extractors import (
    Extractor,
    FlattenExtractor,
    Observations,
    TorchExtractor,
    choose_extractor,
)
from rlx.algorithms.cpu.networks.kernels import floats
from rlx.algorithms.cpu.networks.parameters import FlatOptimizer, FlatParameters
from rlx.algorithms.cpu.networks.tiles import TileExtractor

# SB3 adds this to keep the logarithm of tanh's slope finite.
_EPSILON = 1e-6
# SB3 clips actions to this before it inverts tanh.
_MAX_ACTION = 1 - np.finfo(np.float32).eps


class Network:
    """The features extractor, flat parameters and optimiser of one network of a policy.

    `model` is SB3's module for that network, such as the policy's actor or its critic.
    """

    extractor: Extractor
    optimizer: FlatOptimizer  # A target network has none.

    def __init__(
        self, policy: BaseModel, model: BaseModel, optimizer: Optimizer | None = None
    ) -> None:
        space, module = policy.observation_space, model.features_extractor
        assert module is not None
        extractor_class = choose_extractor(space, vars(policy))
        if extractor_class is CnnExtractor:
            assert isinstance(module, NatureCNN)
            reorder_weights(module)
        left_to_torch = list(module.parameters()) if extractor_class is TorchExtractor else []
        if optimizer:
            self.optimizer = FlatOptimizer(optimizer, left_to_torch)
            self.flat = self.optimizer.flat
        else:
            self.flat = FlatParameters(model.parameters(), left_to_torch)

        if extractor_class is CnnExtractor:
            assert isinstance(module, NatureCNN) and space.shape is not None
            self.extractor = CnnExtractor(module, self.flat, space.shape)
        elif extractor_class is TileExtractor:
            assert isinstance(module, DataEfficientCNN) and space.shape is not None
            self.extractor = TileExtractor(module, self.flat, space.shape)
        elif extractor_class is TorchExtractor:
            self.extractor = TorchExtractor(model)
        else:
            self.extractor = FlattenExtractor(model.observation_space)


class Evaluation(NamedTuple):
    """The result of `ActorCritic.evaluate_actions`."""

    values: np.ndarray
    log_probs: np.ndarray
    entropy: float
    # Takes the gradients of the three fields above, and stores the gradients of the weights.
    backward: Callable[[np.ndarray, np.ndarray, float], None]


class ActorCritic(Network):
    """The policy of A2C and PPO, and that of maskable PPO, which has the same layers."""

    def __init__(self, policy: ActorCriticPolicy) -> None:
        super().__init__(policy, policy, policy.optimizer)
        actor_layers = [*policy.mlp_extractor.policy_net, policy.action_net]
        # A rollout with callbacks evaluates each step alone, and one without evaluates many steps
        # at once. Both must round alike, so only sampling uses the faster path for small batches.
        self.actor = Mlp(self.flat, actor_layers)
        self._sampling_actor = Mlp(self.flat, actor_layers, for_acting=True)
        self.critic = Mlp(self.flat, [*policy.mlp_extractor.value_net, policy.value_net])
        self.distribution = _make_distribution(policy, self.flat)

    def sample_actions(self, features: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Draw an action for each row of features."""
        return self.distribution.sample(self._sampling_actor.forward(features), masks)

    def drawing_ahead(self, n_steps: int, n_envs: int) -> AbstractContextManager[None]:
        """Speed up a rollout without callbacks, which calls `sample_actions` `n_steps` times."""
        if isinstance(self.extractor, TorchExtractor):  # It may draw from torch's generator too.
            return nullcontext()
        return self.distribution.drawing_ahead(n_steps, n_envs)

    def reset_noise(self, n_envs: int) -> None:
        """Draw new exploration matrices, if the policy uses gSDE."""
        if isinstance(self.distribution, distributions.StateDependentGaussian):
            self.distribution.noise.resample(n_envs)

    def predict_values(self, observations: Observations) -> np.ndarray:
        """Return the critic's value of each observation."""
        return self.critic(self.extractor(observations)).ravel()

    def evaluate_actions(
        self, extracted: Forward, actions: np.ndarray, masks: np.ndarray | None
    ) -> Evaluation:
        """Evaluate a batch of actions. `extracted` is the extractor's forward pass on the batch."""
        features, extractor_backward = extracted
        actor_pass, critic_pass = self.actor.forward(features), self.critic.forward(features)
        likelihood = self.distribution.evaluate(actor_pass, actions, masks)

        def backward(
            value_grad: np.ndarray, log_prob_grad: np.ndarray, entropy_grad: float
        ) -> None:
            needed = self.extractor.has_weights  # Otherwise the features need no gradient.
            output_grad = likelihood.backward(log_prob_grad, entropy_grad)
            from_actor = self.actor.backward(actor_pass, output_grad, input_grad=needed)
            from_critic = self.critic.backward(critic_pass, value_grad[:, None], input_grad=needed)
            if needed:
                extractor_backward(from_actor + from_critic)

        values = critic_pass.outputs.ravel()
        return Evaluation(values, likelihood.log_probs, likelihood.mean_entropy, backward)


def _make_distribution(
    policy: ActorCriticPolicy, flat: FlatParameters
) -> distributions.Distribution:
    stock = policy.action_dist
    if isinstance(stock, sb3.DiagGaussianDistribution):
        return distributions.Gaussian(*flat.arrays(policy.get_parameter("log_std")))
    if isinstance(stock, sb3.StateDependentNoiseDistribution):
        noise = StateDependentNoise(stock, *flat.arrays(policy.get_parameter("log_std")))
        return distributions.StateDependentGaussian(noise)
    if isinstance(stock, sb3.BernoulliDistribution):
        return distributions.Bernoulli()
    # The rest are categorical. That includes maskable Bernoulli, with two options for each action.
    sizes = stock.action_dims if hasattr(stock, "action_dims") else [vars(stock)["action_dim"]]
    return distributions.Categorical(sizes)


class FeedForward(Network):
    """An extractor followed by dense `layers`: DQN's Q network, or TD3's actor."""

    def __init__(
        self,
        policy: BaseModel,
        model: BaseModel,
        layers: Iterable[nn.Module],
        optimizer: Optimizer | None = None,
    ) -> None:
        super().__init__(policy, model, optimizer)
        self._mlp = Mlp(self.flat, layers, for_acting=True)

    def __call__(self, observations: Observations) -> np.ndarray:
        return self._mlp(self.extractor(observations))

    def forward(self, observations: Observations) -> Forward:
        """Return the outputs and their backward function."""
        features, extractor_backward = self.extractor.forward(observations)
        mlp_pass = self._mlp.forward(features)

        def backward(output_grad: np.ndarray) -> None:
            needed = self.extractor.has_weights
            extractor_backward(self._mlp.backward(mlp_pass, output_grad, input_grad=needed))

        return mlp_pass.outputs, backward


class Critics(Network):
    """The Q networks of SAC, TQC or TD3, and their target networks.

    Q values have the shape (critic, sample, quantile). Only TQC has more than one quantile.
    """

    def __init__(self, policy: SACPolicy | TD3Policy) -> None:
        critic, target = policy.critic, policy.critic_target
        super().__init__(policy, critic, critic.optimizer)
        self.target = Network(policy, target)
        self._first = Mlp(self.flat, critic.q_networks[0].children())
        self._all = Mlp(self.flat, *(q.children() for q in critic.q_networks))
        self._targets = Mlp(self.target.flat, *(q.children() for q in target.q_networks))

    def target_values(self, observations: Observations, actions: np.ndarray) -> np.ndarray:
        """Return the Q values of the target networks."""
        return _q_forward(self._targets, self.target.extractor(observations), actions)[0]

    def forward(self, observations: Observations, actions: np.ndarray) -> Forward:
        """Return the Q values, and a backward function that stores the weights' gradients."""
        features, extractor_backward = self.extractor.forward(observations)
        q_values, mlp_pass = _q_forward(self._all, features, actions)

        def backward(q_grad: np.ndarray) -> None:
            needed = self.extractor.has_weights
            input_grad = self._all.backward(mlp_pass, q_grad, input_grad=needed)
            if needed:
                extractor_backward(input_grad[:, : features.shape[1]])

        return q_values, backward

    def forward_for_actor(
        self, observations: Observations, actions: np.ndarray, *, only_first: bool = False
    ) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        """Return the Q values, and a backward function that returns the actions' gradient."""
        mlp = self._first if only_first else self._all
        q_values, mlp_pass = _q_forward(mlp, self.extractor(observations), actions)

        def backward(q_grad: np.ndarray) -> np.ndarray:
            input_grad = mlp.backward(mlp_pass, q_grad, weight_grads=False, input_grad=True)
            return input_grad[:, -actions.shape[1] :]

        return q_values, backward

    def update_targets(self, tau: float) -> None:
        """Move the target networks the fraction `tau` of the way to the trained ones."""
        self.target.flat.polyak_update(self.flat, tau)


def _q_forward(mlp: Mlp, features: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, MlpPass]:
    mlp_pass = mlp.forward_joined(features, actions, axis=1)
    outputs = mlp_pass.outputs
    return outputs if outputs.ndim == 3 else outputs[None], mlp_pass


# Actions, their log-probabilities and a backward function. See `SquashedActor.sample`. A head's
# backward function returns the gradient of the latent features.
_HeadSample = tuple[np.ndarray, np.ndarray, Callable[[np.ndarray, float], np.ndarray]]


class SquashedActor(Network):
    """The actor of SAC and TQC. Its actions are the tanh of a Gaussian sample."""

    def __init__(self, policy: SACPolicy) -> None:
        actor = policy.actor
        super().__init__(policy, actor, actor.optimizer)
        self._body = Mlp(self.flat, actor.latent_pi, for_acting=True)
        head_class = _StateDependentHead if actor.use_sde else GaussianHead
        self._head = head_class(policy, self.flat)

    def act(self, observations: Observations) -> np.ndarray:
        """Draw one action for each observation."""
        return self._head.act(self._body(self.extractor(observations)))

    def sample(
        self, observations: Observations, next_observations: Observations
    ) -> tuple[np.ndarray, np.ndarray, Callable[[np.ndarray, float], None]]:
        """Draw actions for both batches in one pass, with the rows for `observations` first.

        Return the actions, their log-probabilities and a backward function. That function takes
        the gradients of the first batch only: of its actions, and of each log-probability.
        """
        features, extractor_backward = self.extractor.forward(observations)
        body = self._body.forward_joined(features, self.extractor(next_observations), axis=0)
        actions, log_probs, head_backward = self._head.sample(body.outputs, len(features))

        def backward(action_grad: np.ndarray, log_prob_grad: float) -> None:
            latent_grad = head_backward(action_grad, log_prob_grad)
            needed = self.extractor.has_weights
            extractor_backward(self._body.backward(body, latent_grad, input_grad=needed))

        return actions, log_probs, backward


class GaussianHead:
    """SAC's usual head, which computes a mean and a standard deviation for each action."""

    def __init__(self, policy: SACPolicy, flat: FlatParameters) -> None:
        mu, log_std = policy.actor.mu, policy.actor.get_submodule("log_std")
        self._mean_and_log_std = Mlp(flat, [mu], [log_std])
        self._action_dim = get_action_dim(policy.action_space)
        self._noise, self._library = Noise(), kernels.library()

    def act(self, latent: np.ndarray) -> np.ndarray:
        """Draw one action for each row."""
        noise = self._noise((len(latent), self._action_dim))
        return self._squash(self._mean_and_log_std.forward(latent), noise)[0]

    def sample(self, latent: np.ndarray, batch_size: int) -> _HeadSample:
        """Draw actions for one or more batches. Only the first batch has a backward pass."""
        mlp_pass, shape = self._mean_and_log_std.forward(latent), (batch_size, self._action_dim)
        # SB3 draws the noise for each batch separately.
        noise = np.empty((len(latent), self._action_dim), np.float32)
        for start in range(0, len(latent), batch_size):
            noise[start : start + batch_size] = self._noise(shape)
        actions, log_probs = self._squash(mlp_pass, noise)

        def backward(action_grad: np.ndarray, log_prob_grad: float) -> np.ndarray:
            output_grad = np.empty((2, *shape), np.float32)
            self._library.squashed_gaussian_backward(
                mlp_pass.outputs_pointer,
                floats(noise),
                *noise.shape,
                floats(actions),
                as_floats(action_grad, batch_size * self._action_dim),
                log_prob_grad,
                batch_size,
                floats(output_grad),
            )
            return self._mean_and_log_std.backward(mlp_pass, output_grad, input_grad=True)

        return actions, log_probs, backward

    def _squash(self, mlp_pass: MlpPass, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        actions, log_probs = (
            np.empty(noise.shape, np.float32),
            np.empty((len(noise), 1), np.float32),
        )
        self._library.squashed_gaussian_forward(
            mlp_pass.outputs_pointer,
            floats(noise),
            *noise.shape,
            floats(actions),
            floats(log_probs),
        )
        return actions, log_probs


class _StateDependentHead:
    """gSDE in SAC. Unlike in PPO, the gradient flows through the noise into the latent features."""

    def __init__(self, policy: SACPolicy, flat: FlatParameters) -> None:
        actor = policy.actor
        mu: nn.Module = actor.mu
        self._max_mean = np.inf
        if isinstance(mu, nn.Sequential):  # SB3 has added a layer that clips the mean.
            mu, self._max_mean = mu[0], actor.clip_mean
        self._mean = Mlp(flat, [mu])
        assert isinstance(actor.action_dist, sb3.StateDependentNoiseDistribution)
        log_std = actor.get_parameter("log_std")
        self._noise = StateDependentNoise(actor.action_dist, *flat.arrays(log_std))

    def act(self, latent: np.ndarray) -> np.ndarray:
        means = clip(self._mean(latent), -self._max_mean, self._max_mean)
        return np.tanh(means + self._noise(latent))

    def sample(self, latent: np.ndarray, batch_size: int) -> _HeadSample:
        noise, mean_pass = self._noise, self._mean.forward(latent)
        noise.resample(1)
        matrix, variance = noise.shared_matrix(), noise.variance(latent)
        means = clip(mean_pass.outputs, -self._max_mean, self._max_mean)
        actions = np.tanh(means + latent @ matrix)
        # SB3 recovers the Gaussian sample from the action, which is inexact near -1 and 1.
        clipped = clip(actions, -_MAX_ACTION, _MAX_ACTION)
        offsets = np.arctanh(clipped) - means
        scaled_offsets = offsets / variance
        tanh_slopes = 1.0 - clipped * clipped
        log_probs = -0.5 * (scaled_offsets * offsets + np.log(variance))
        log_probs = log_probs - np.log(tanh_slopes + _EPSILON) - HALF_LOG_2PI

        def backward(action_grad: np.ndarray, log_prob_grad: float) -> np.ndarray:
            rows = slice(batch_size)
            # The derivative of the log-probability with respect to the Gaussian sample.
            log_prob_slopes = 2 * clipped * tanh_slopes / (tanh_slopes + _EPSILON) - scaled_offsets
            log_prob_slopes *= clipped == actions
            noise_grad = action_grad * (1.0 - actions[rows] ** 2)
            noise_grad += log_prob_grad * log_prob_slopes[rows]
            mean_grad = noise_grad + log_prob_grad * scaled_offsets[rows]
            mean_grad *= (means == mean_pass.outputs)[rows]
            variance_slopes = scaled_offsets * scaled_offsets - 1 / variance
            variance_grad = 0.5 * log_prob_grad * variance_slopes[rows]

            noise.backward(latent[rows], variance_grad, latent[rows].T @ noise_grad)
            latent_grad = self._mean.backward(mean_pass, mean_grad, input_grad=True)
            latent_grad += np.dot(noise_grad, matrix.T)
            return latent_grad + latent[rows] * np.dot(variance_grad, 2 * noise.std().T ** 2)

        return actions, log_probs.sum(axis=1, keepdims=True), backward


def clip(values: np.ndarray, low: ArrayLike, high: ArrayLike) -> np.ndarray:
    """Do what `np.clip` does, several times as fast on a small array."""
    return np.minimum(np.maximum(values, low), high)
