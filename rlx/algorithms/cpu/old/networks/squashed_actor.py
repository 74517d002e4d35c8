"""The actor of SAC and TQC, whose actions are the tanh of a Gaussian sample, without autograd."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from rlx.algorithms.cpu.old.networks import kernels
from rlx.algorithms.cpu.old.networks.dense import Mlp
from rlx.algorithms.cpu.old.networks.distributions import (
    HALF_LOG_2PI,
    ExplorationMatrices,
    Noise,
)
from rlx.algorithms.cpu.old.networks.extractors import Network
from rlx.algorithms.cpu.old.networks.flat import FlatParameters
from rlx.algorithms.cpu.old.networks.observations import Observations

# What SB3 adds to keep the logarithm of tanh's slope finite.
_EPSILON = 1e-6
# The action nearest to 1 whose tanh SB3 undoes.
_EDGE = 1 - np.finfo(np.float32).eps

# Takes the gradients of the first rows' actions and of each of their log-probabilities.
_Backward = Callable[[np.ndarray, float], Any]


class Sample(NamedTuple):
    """Actions for a minibatch's observations, and then for the next observations."""

    actions: np.ndarray
    log_probs: np.ndarray
    backward: _Backward


class SquashedActor(Network):
    """A body, and a head that turns its latent features into actions between -1 and 1."""

    def __init__(self, policy: Any) -> None:
        actor = policy.actor
        super().__init__(policy, actor, actor.optimizer)
        self._body = Mlp(self.flat, actor.latent_pi, acts=True)
        self._head = (_StateDependentHead if actor.use_sde else _GaussianHead)(actor, self.flat)

    def act(self, observations: Observations) -> np.ndarray:
        """Draw one action for each observation."""
        return self._head.act(self._body(self.extractor(observations)))

    def sample(self, observations: Observations, next_observations: Observations) -> Sample:
        """Sample for both in one pass. Its `backward` takes a step on the first half alone."""
        features, extraction = self.extractor.trace(observations)
        body = self._body.trace(np.concatenate([features, self.extractor(next_observations)]))
        actions, log_probs, to_latent = self._head.sample(body.outputs, len(features))

        def descend(action_gradient: np.ndarray, log_prob_gradient: float) -> None:
            gradient = to_latent(action_gradient, log_prob_gradient)
            gradient = self._body.backward(body, gradient, inputs=self.extractor.has_weights)
            self.extractor.backward(extraction, gradient)
            self.optimizer.step()

        return Sample(actions, log_probs, descend)


def _clip(values: np.ndarray, low: Any, high: Any) -> np.ndarray:
    # On a small array `np.clip` takes several times as long.
    return np.minimum(np.maximum(values, low), high)


class _GaussianHead:
    """A mean and a deviation for each action, which `c/squashing.c` takes from there."""

    def __init__(self, actor: Any, flat: FlatParameters) -> None:
        self._layers, self._width = Mlp(flat, [actor.mu], [actor.log_std]), actor.mu.out_features
        self._noise, self._library = Noise(), kernels.library()

    def act(self, latent: np.ndarray) -> np.ndarray:
        return self._squash(self._layers(latent), self._noise((len(latent), self._width)))[0]

    def sample(self, latent: np.ndarray, count: int) -> Sample:
        trace, shape = self._layers.trace(latent), (count, self._width)
        noise = np.empty((2 * count, self._width), np.float32)
        noise[:count] = self._noise(shape)
        noise[count:] = self._noise(shape)
        actions, log_probs = self._squash(trace.outputs, noise)

        def backward(action_gradient: np.ndarray, log_prob_gradient: float) -> np.ndarray:
            result, dense = np.empty((2, *shape), np.float32), action_gradient.astype(np.float32)
            self._library.squash_backward(
                trace.outputs, noise, *noise.shape, actions, dense, log_prob_gradient, count, result
            )
            return self._layers.backward(trace, result, inputs=True)

        return Sample(actions, log_probs, backward)

    def _squash(self, outputs: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        actions, log_probs = np.empty_like(noise), np.empty((len(noise), 1), np.float32)
        self._library.squash(outputs, noise, *noise.shape, actions, log_probs)
        return actions, log_probs


class _StateDependentHead:
    """gSDE. Unlike PPO's, its gradient goes into the latent features and the matrix drawn."""

    def __init__(self, actor: Any, flat: FlatParameters) -> None:
        is_clipped = isinstance(actor.mu, nn.Sequential)
        self._mean = Mlp(flat, [actor.mu[0] if is_clipped else actor.mu])
        self._bound = actor.clip_mean if is_clipped else np.inf
        self._matrices = ExplorationMatrices(actor.action_dist, *flat.arrays(actor.log_std))

    def act(self, latent: np.ndarray) -> np.ndarray:
        means = _clip(self._mean(latent), -self._bound, self._bound)
        return np.tanh(means + self._matrices.noise(latent))

    def sample(self, latent: np.ndarray, count: int) -> Sample:
        matrices, trace = self._matrices, self._mean.trace(latent)
        matrices.resample(1)
        matrix, variances = matrices.shared(), matrices.variances(latent)
        means = _clip(trace.outputs, -self._bound, self._bound)
        actions = np.tanh(means + latent @ matrix)
        # SB3 finds the Gaussian's sample anew from the action, which has lost it near 1.
        inner = _clip(actions, -_EDGE, _EDGE)
        offsets = np.arctanh(inner) - means
        pulls, slopes = offsets / variances, 1.0 - inner * inner
        log_probs = -0.5 * (pulls * offsets + np.log(variances)) - np.log(slopes + _EPSILON)

        def backward(action_gradient: np.ndarray, log_prob_gradient: float) -> np.ndarray:
            own, rows = slice(count), latent[:count]
            squashing = (2 * inner * slopes / (slopes + _EPSILON) - pulls) * (inner == actions)
            to_noise = action_gradient * (1.0 - actions[own] ** 2)
            to_noise += log_prob_gradient * squashing[own]
            to_mean = (to_noise + log_prob_gradient * pulls[own]) * (means == trace.outputs)[own]
            to_variances = 0.5 * log_prob_gradient * (pulls * pulls - 1 / variances)[own]
            matrices.store_gradient(rows, to_variances, rows.T @ to_noise)
            gradient = self._mean.backward(trace, to_mean, inputs=True)
            gradient += np.dot(to_noise, matrix.T)
            return gradient + rows * np.dot(to_variances, 2 * matrices.deviations().T ** 2)

        return Sample(actions, (log_probs - HALF_LOG_2PI).sum(axis=1, keepdims=True), backward)
