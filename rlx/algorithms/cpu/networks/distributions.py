"""Action distributions on NumPy arrays, with their gradients.

Noise comes from torch's global generator, in the order in which SB3 draws it. One seed therefore
gives the same actions with and without the fast paths, until rounding errors add up.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution

from rlx.algorithms.cpu.networks.dense import MlpPass

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# The logit that sb3-contrib gives an illegal action.
_MASKED_LOGIT = np.float32(-1e8)


class Likelihood(NamedTuple):
    """A distribution's evaluation of a batch of actions."""

    log_probs: np.ndarray
    mean_entropy: float
    # Takes the gradients of the two fields above, and returns the gradient of the actor's outputs.
    backward: Callable[[np.ndarray, float], np.ndarray]


class Distribution(ABC):
    """A distribution for each row of an actor's forward pass. `masks` mark the legal actions."""

    @abstractmethod
    def sample(self, actor: MlpPass, masks: np.ndarray | None) -> np.ndarray:
        """Draw one action for each row."""

    @abstractmethod
    def evaluate(self, actor: MlpPass, actions: np.ndarray, masks: np.ndarray | None) -> Likelihood:
        """Evaluate one action for each row."""

    def log_prob(self, actor: MlpPass, actions: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return exactly the log-probabilities of `evaluate`. A subclass may do so faster."""
        return self.evaluate(actor, actions, masks).log_probs


class Noise:
    """Draws arrays from torch's generator. The next draw of the same shape overwrites the last."""

    def __init__(self, fill: Callable[[torch.Tensor], object] = torch.Tensor.normal_) -> None:
        self._fill = fill
        # Making a tensor and its array takes three times as long as filling a small one.
        self._buffers: dict[tuple[int, ...], tuple[torch.Tensor, np.ndarray]] = {}

    def __call__(self, shape: tuple[int, ...]) -> np.ndarray:
        if shape not in self._buffers:
            tensor = torch.empty(shape)
            self._buffers[shape] = tensor, tensor.numpy()
        tensor, array = self._buffers[shape]
        self._fill(tensor)
        return array


class Categorical(Distribution):
    """One or more discrete choices with `sizes` options each. Their logits lie side by side."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = np.array(sizes, np.int64)
        ends = self._sizes.cumsum()
        self._starts = ends - self._sizes
        self._columns = [slice(start, end) for start, end in zip(self._starts, ends, strict=True)]
        self._exponential_noise = Noise(torch.Tensor.exponential_)

    def sample(self, actor: MlpPass, masks: np.ndarray | None) -> np.ndarray:
        all_logits = actor.outputs if masks is None else self._shifted_logits(actor, masks)
        actions = np.empty((len(all_logits), len(self._columns)), np.int64)
        for choice, columns in enumerate(self._columns):
            # The Gumbel-max trick, on the same draws that torch.multinomial makes.
            logits = all_logits[:, columns]
            gumbel_scores = logits - np.log(self._exponential_noise(logits.shape))
            actions[:, choice] = gumbel_scores.argmax(axis=1)
        return actions

    def evaluate(self, actor: MlpPass, actions: np.ndarray, masks: np.ndarray | None) -> Likelihood:
        batch_size, log_probs = len(actions), self._log_softmax(actor, masks)
        probs = np.exp(log_probs)
        p_log_p = probs * log_probs if masks is None else probs * log_probs * masks
        taken = np.arange(batch_size)[:, None], actions.astype(np.int64, copy=False) + self._starts

        def backward(log_prob_grad: np.ndarray, entropy_grad: float) -> np.ndarray:
            # First with respect to all the log-probabilities, then through the softmax.
            grad = p_log_p * (-entropy_grad / batch_size)
            grad[taken] += log_prob_grad[:, None]
            grad -= probs * self._reduce_per_choice(np.add, grad)
            return grad if masks is None else grad * masks

        entropy = -float(p_log_p.sum()) / batch_size
        return Likelihood(log_probs[taken].sum(axis=1), entropy, backward)

    def log_prob(self, actor: MlpPass, actions: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        if len(self._sizes) > 1:
            return super().log_prob(actor, actions, masks)
        return self._log_softmax(actor, masks)[np.arange(len(actions)), actions[:, 0]]

    def _log_softmax(self, actor: MlpPass, masks: np.ndarray | None) -> np.ndarray:
        logits = self._shifted_logits(actor, masks)
        logits -= np.log(self._reduce_per_choice(np.add, np.exp(logits)))
        return logits

    def _shifted_logits(self, actor: MlpPass, masks: np.ndarray | None) -> np.ndarray:
        """Return the masked logits minus the largest of their choice."""
        logits = actor.outputs if masks is None else np.where(masks, actor.outputs, _MASKED_LOGIT)
        return logits - self._reduce_per_choice(np.maximum, logits)

    def _reduce_per_choice(self, operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        """Reduce the columns of each choice. The result broadcasts against `values`."""
        reduced = operation.reduceat(values, self._starts, axis=1)
        return reduced.repeat(self._sizes, axis=1) if len(self._sizes) > 1 else reduced


class Bernoulli(Distribution):
    """Independent binary actions, with one logit each."""

    def sample(self, actor: MlpPass, masks: np.ndarray | None) -> np.ndarray:
        return torch.from_numpy(actor.outputs).sigmoid().bernoulli().numpy()

    def evaluate(self, actor: MlpPass, actions: np.ndarray, masks: np.ndarray | None) -> Likelihood:
        logits, batch_size, taken = actor.outputs, len(actions), actions.astype(np.float32)
        softplus = np.logaddexp(0, logits)
        probs = np.exp(logits - softplus)

        def backward(log_prob_grad: np.ndarray, entropy_grad: float) -> np.ndarray:
            from_entropy = logits * probs * (probs - 1) * (entropy_grad / batch_size)
            return log_prob_grad[:, None] * (taken - probs) + from_entropy

        entropy = float((softplus - probs * logits).sum()) / batch_size
        return Likelihood((taken * logits - softplus).sum(axis=1), entropy, backward)


class Gaussian(Distribution):
    """A diagonal Gaussian. The actor gives its means, and `log_std` is a learned parameter."""

    def __init__(self, log_std: np.ndarray, log_std_grad: np.ndarray) -> None:
        self.log_std, self._log_std_grad = log_std, log_std_grad
        self._noise = Noise()

    def sample(self, actor: MlpPass, masks: np.ndarray | None) -> np.ndarray:
        return actor.outputs + self._noise(actor.outputs.shape) * np.exp(self.log_std[None])

    def evaluate(self, actor: MlpPass, actions: np.ndarray, masks: np.ndarray | None) -> Likelihood:
        std = np.exp(self.log_std)
        z = (actions.astype(np.float32, copy=False) - actor.outputs) / std
        z_squared = z * z
        log_normalizer = sum(self.log_std.tolist()) + len(std) * HALF_LOG_2PI

        def backward(log_prob_grad: np.ndarray, entropy_grad: float) -> np.ndarray:
            self._log_std_grad[:] = np.dot(log_prob_grad, z_squared - 1.0) + entropy_grad
            return log_prob_grad[:, None] * z / std

        log_probs = -0.5 * z_squared.sum(axis=1) - log_normalizer
        return Likelihood(log_probs, log_normalizer + len(std) / 2, backward)


class StateDependentNoise:
    """The noise of gSDE: the actor's latent features times a random exploration matrix.

    The matrices are stored in SB3's distribution, where `predict` and callbacks find them.
    """

    def __init__(
        self, sb3: StateDependentNoiseDistribution, log_std: np.ndarray, log_std_grad: np.ndarray
    ) -> None:
        self._sb3, self.log_std, self._log_std_grad = sb3, log_std, log_std_grad
        self._noise = Noise()

    def std(self) -> np.ndarray:
        """Return the standard deviation of each entry of the exploration matrix."""
        std = np.exp(self.log_std)
        if not self._sb3.use_expln:
            return std
        # With `use_expln`, it grows only logarithmically above 1.
        return np.where(self.log_std > 0, np.log1p(self._positive_log_std()) + 1, std)

    def resample(self, n_envs: int) -> None:
        """Draw the shared matrix, and a matrix for each environment."""
        std = self.std()
        self._sb3.exploration_mat = torch.from_numpy(self._noise(std.shape) * std)
        self._sb3.exploration_matrices = torch.from_numpy(self._noise((n_envs, *std.shape)) * std)

    def shared_matrix(self) -> np.ndarray:
        """Return the matrix for a batch that does not have one row for each environment."""
        return self._sb3.exploration_mat.numpy(force=True)

    def __call__(self, latent: np.ndarray) -> np.ndarray:
        """Return the noise for each row."""
        matrices = self._sb3.exploration_matrices
        if len(latent) == 1 or len(latent) != matrices.shape[0]:
            return latent @ self.shared_matrix()
        return (latent[:, None] @ matrices.numpy(force=True))[:, 0]

    def variance(self, latent: np.ndarray) -> np.ndarray:
        """Return the variance of the noise, over all the matrices that could be drawn."""
        # Row by row, because the rounding of one large product depends on the number of rows.
        rows = (latent * latent)[:, None] @ self.std() ** 2
        return rows[:, 0] + self._sb3.epsilon

    def backward(
        self, latent: np.ndarray, variance_grad: np.ndarray, matrix_grad: np.ndarray | None = None
    ) -> None:
        """Store the gradient of `log_std`, given those of the variance and the shared matrix."""
        std = self.std()
        grad = 2 * std * std * ((latent * latent).T @ variance_grad)  # with respect to log(std)
        if matrix_grad is not None:
            grad += matrix_grad * self.shared_matrix()
        if self._sb3.use_expln:
            grad /= np.where(self.log_std > 0, std * (1 + self._positive_log_std()), 1)
        self._log_std_grad[:] = grad

    def _positive_log_std(self) -> np.ndarray:
        return np.maximum(self.log_std, 0) + self._sb3.epsilon


class StateDependentGaussian(Distribution):
    """gSDE in A2C and PPO. No gradient flows from the noise into the latent features."""

    def __init__(self, noise: StateDependentNoise) -> None:
        self.noise, self.log_std = noise, noise.log_std

    def sample(self, actor: MlpPass, masks: np.ndarray | None) -> np.ndarray:
        return actor.outputs + self.noise(actor.latent)

    def evaluate(self, actor: MlpPass, actions: np.ndarray, masks: np.ndarray | None) -> Likelihood:
        batch_size, latent = len(actions), actor.latent
        variance = self.noise.variance(latent)
        offsets = actions.astype(np.float32, copy=False) - actor.outputs
        scaled_offsets = offsets / variance
        z_squared = scaled_offsets * offsets
        log_normalizers = 0.5 * np.log(variance) + HALF_LOG_2PI

        def backward(log_prob_grad: np.ndarray, entropy_grad: float) -> np.ndarray:
            row_grad = log_prob_grad[:, None]
            log_std_grad = row_grad * (z_squared - 1.0) + entropy_grad / batch_size
            self.noise.backward(latent, 0.5 * log_std_grad / variance)
            return row_grad * scaled_offsets

        entropy = float(log_normalizers.sum()) / batch_size + offsets.shape[1] / 2
        return Likelihood((-0.5 * z_squared - log_normalizers).sum(axis=1), entropy, backward)
