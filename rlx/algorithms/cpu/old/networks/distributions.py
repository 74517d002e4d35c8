"""The action distributions of A2C and PPO on NumPy arrays, with their gradients.

Noise comes from torch's global generator, drawn as SB3 draws it: one seed gives the same actions
with and without the fast paths, until rounding errors add up.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rlx.algorithms.cpu.old.networks.dense import Trace

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# The logit that sb3-contrib gives an illegal action.
_MASKED = np.float32(-1e8)


class Likelihood(NamedTuple):
    """What a distribution makes of some actions."""

    log_probs: np.ndarray
    mean_entropy: float
    # Takes the gradients of the two fields above, and gives that of the actor's outputs.
    backward: Callable[[np.ndarray, float], np.ndarray]


class Distribution:
    """A distribution for each row of an actor's forward pass. `masks` mark the legal actions."""

    def sample(self, trace: Trace, masks: np.ndarray | None) -> np.ndarray:
        """Draw one action for each row."""
        raise NotImplementedError

    def evaluate(self, trace: Trace, actions: np.ndarray, masks: np.ndarray | None) -> Likelihood:
        """Evaluate one action for each row."""
        raise NotImplementedError

    def log_probs(self, trace: Trace, actions: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """What `evaluate` gives, to the last bit, for a caller that needs no more."""
        return self.evaluate(trace, actions, masks).log_probs


class Noise:
    """Draws from torch's generator. Each lasts until the next of its shape."""

    def __init__(self, fill: Callable[[torch.Tensor], Any] = torch.Tensor.normal_) -> None:
        self._fill = fill
        # Making a tensor and its array takes three times as long as filling a small one.
        self._memory: dict[tuple[int, ...], tuple[torch.Tensor, np.ndarray]] = {}

    def __call__(self, shape: tuple[int, ...]) -> np.ndarray:
        if shape not in self._memory:
            self._memory[shape] = (tensor := torch.empty(shape)), tensor.numpy()
        tensor, array = self._memory[shape]
        self._fill(tensor)
        return array


class Categorical(Distribution):
    """One or more discrete choices, of so many `sizes`, whose logits stand side by side."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = np.array(sizes, np.int64)
        self._starts = self._sizes.cumsum() - self._sizes
        self._choices = [slice(a, a + b) for a, b in zip(self._starts, self._sizes, strict=True)]
        self._clocks = Noise(torch.Tensor.exponential_)

    def sample(self, trace: Trace, masks: np.ndarray | None) -> np.ndarray:
        logits = trace.outputs if masks is None else self._shifted(trace.outputs, masks)
        actions = np.empty((len(logits), len(self._choices)), np.int64)
        for column, choice in enumerate(self._choices):
            # The race of exponential clocks that torch.multinomial runs, in logarithms.
            own = logits[:, choice]
            actions[:, column] = (own - np.log(self._clocks(own.shape))).argmax(axis=1)
        return actions

    def evaluate(self, trace: Trace, actions: np.ndarray, masks: np.ndarray | None) -> Likelihood:
        count, log_probs = len(actions), self._shifted(trace.outputs, masks)
        log_probs -= np.log(self._by_choice(np.add, np.exp(log_probs)))
        probs = np.exp(log_probs)
        terms = probs * log_probs if masks is None else probs * log_probs * masks
        taken = np.arange(count)[:, None], actions.astype(np.int64, copy=False) + self._starts

        def backward(log_prob_gradient: np.ndarray, entropy_gradient: float) -> np.ndarray:
            # First with respect to all the log-probabilities, then through their normalisation.
            gradient = terms * (-entropy_gradient / count)
            gradient[taken] += log_prob_gradient[:, None]
            gradient -= probs * self._by_choice(np.add, gradient)
            return gradient if masks is None else gradient * masks

        return Likelihood(log_probs[taken].sum(axis=1), -float(terms.sum()) / count, backward)

    def log_probs(self, trace: Trace, actions: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        if len(self._sizes) > 1:
            return super().log_probs(trace, actions, masks)
        shifted = self._shifted(trace.outputs, masks)
        shifted -= np.log(self._by_choice(np.add, np.exp(shifted)))
        return shifted[np.arange(len(actions)), actions[:, 0]]

    def _shifted(self, logits: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        if masks is not None:
            logits = np.where(masks, logits, _MASKED)
        return logits - self._by_choice(np.maximum, logits)

    def _by_choice(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Reduce each choice's columns, to a result that lines up with `values`."""
        reduced = operation.reduceat(values, self._starts, axis=1)
        return reduced.repeat(self._sizes, axis=1) if len(self._sizes) > 1 else reduced


class Bernoulli(Distribution):
    """Independent switches, each with a logit."""

    def sample(self, trace: Trace, masks: np.ndarray | None) -> np.ndarray:
        return torch.from_numpy(trace.outputs).sigmoid().bernoulli().numpy()

    def evaluate(self, trace: Trace, actions: np.ndarray, masks: np.ndarray | None) -> Likelihood:
        logits, count, chosen = trace.outputs, len(actions), actions.astype(np.float32)
        normalisers = np.logaddexp(0, logits)
        probs = np.exp(logits - normalisers)

        def backward(log_prob_gradient: np.ndarray, entropy_gradient: float) -> np.ndarray:
            of_entropy = logits * probs * (probs - 1) * (entropy_gradient / count)
            return log_prob_gradient[:, None] * (chosen - probs) + of_entropy

        entropy = float((normalisers - probs * logits).sum()) / count
        return Likelihood((chosen * logits - normalisers).sum(axis=1), entropy, backward)


class Gaussian(Distribution):
    """A diagonal Gaussian whose means are the actor's outputs and whose deviations are learnt."""

    def __init__(self, log_std: np.ndarray, log_std_gradient: np.ndarray) -> None:
        self.log_std, self._log_std_gradient = log_std, log_std_gradient
        self._noise = Noise()

    def sample(self, trace: Trace, masks: np.ndarray | None) -> np.ndarray:
        return trace.outputs + self._noise(trace.outputs.shape) * np.exp(self.log_std[None])

    def evaluate(self, trace: Trace, actions: np.ndarray, masks: np.ndarray | None) -> Likelihood:
        std = np.exp(self.log_std)
        scores = (actions.astype(np.float32, copy=False) - trace.outputs) / std
        squares = scores * scores
        log_normaliser = sum(self.log_std.tolist()) + len(std) * HALF_LOG_2PI

        def backward(log_prob_gradient: np.ndarray, entropy_gradient: float) -> np.ndarray:
            self._log_std_gradient[:] = np.dot(log_prob_gradient, squares - 1.0) + entropy_gradient
            return log_prob_gradient[:, None] * scores / std

        log_probs = -0.5 * squares.sum(axis=1) - log_normaliser
        return Likelihood(log_probs, log_normaliser + len(std) / 2, backward)


class ExplorationMatrices:
    """gSDE's noise: the product of the actor's latent features with a random matrix.

    The matrices are kept in SB3's `distribution`, where `predict` and callbacks find them.
    """

    def __init__(self, distribution: Any, log_std: np.ndarray, gradient: np.ndarray) -> None:
        self._distribution, self.log_std, self._log_std_gradient = distribution, log_std, gradient
        self._noise = Noise()

    def deviations(self) -> np.ndarray:
        """Those of a matrix's entries. `use_expln` has them grow only slowly beyond 1."""
        std = np.exp(self.log_std)
        if not self._distribution.use_expln:
            return std
        return np.where(self.log_std > 0, np.log1p(self._above_zero()) + 1, std)

    def resample(self, n_envs: int) -> None:
        """Draw one matrix for any batch, and one for each environment."""
        std = self.deviations()
        one, several = self._noise(std.shape) * std, self._noise((n_envs, *std.shape)) * std
        self._distribution.exploration_mat = torch.from_numpy(one)
        self._distribution.exploration_matrices = torch.from_numpy(several)

    def shared(self) -> np.ndarray:
        """The matrix for a batch that does not have a row for each environment."""
        return self._distribution.exploration_mat.numpy(force=True)

    def noise(self, latent: np.ndarray) -> np.ndarray:
        """The noise for each row."""
        several = self._distribution.exploration_matrices
        if len(latent) == 1 or len(latent) != several.shape[0]:
            return latent @ self.shared()
        return (latent[:, None] @ several.numpy(force=True))[:, 0]

    def variances(self, latent: np.ndarray) -> np.ndarray:
        """The variance of the noise, over all the matrices that might have been drawn."""
        # Row by row, since one product's rounding would depend on the number of rows.
        rows = (latent * latent)[:, None] @ self.deviations() ** 2
        return rows[:, 0] + self._distribution.epsilon

    def store_gradient(
        self, latent: np.ndarray, of_variances: np.ndarray, of_matrix: np.ndarray | None = None
    ) -> None:
        """Go back to `log_std` from the gradients of `variances` and of the `shared` matrix."""
        std = self.deviations()
        gradient = 2 * std * std * ((latent * latent).T @ of_variances)  # in the logarithm of std
        if of_matrix is not None:
            gradient += of_matrix * self.shared()
        if self._distribution.use_expln:
            gradient /= np.where(self.log_std > 0, std * (1 + self._above_zero()), 1)
        self._log_std_gradient[:] = gradient

    def _above_zero(self) -> np.ndarray:
        return np.maximum(self.log_std, 0) + self._distribution.epsilon


class StateDependentGaussian(Distribution):
    """The Gaussian of gSDE. No gradient goes from its noise into the latent features."""

    def __init__(self, matrices: ExplorationMatrices) -> None:
        self.matrices, self.log_std = matrices, matrices.log_std

    def sample(self, trace: Trace, masks: np.ndarray | None) -> np.ndarray:
        return trace.outputs + self.matrices.noise(trace.latent)

    def evaluate(self, trace: Trace, actions: np.ndarray, masks: np.ndarray | None) -> Likelihood:
        count, latent = len(actions), trace.latent
        variances = self.matrices.variances(latent)
        offsets = actions.astype(np.float32, copy=False) - trace.outputs
        slopes = offsets / variances
        squares, log_normalisers = slopes * offsets, 0.5 * np.log(variances) + HALF_LOG_2PI

        def backward(log_prob_gradient: np.ndarray, entropy_gradient: float) -> np.ndarray:
            each = log_prob_gradient[:, None]
            of_log_std = each * (squares - 1.0) + entropy_gradient / count
            self.matrices.store_gradient(latent, 0.5 * of_log_std / variances)
            return each * slopes

        entropy = float(log_normalisers.sum()) / count + offsets.shape[1] / 2
        return Likelihood((-0.5 * squares - log_normalisers).sum(axis=1), entropy, backward)
