"""Action distributions on NumPy arrays, with their gradients.

Noise comes from torch's global generator, in the order in which SB3 draws it. One seed therefore
gives the same actions with and without the fast paths, until rounding errors add up.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution

from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.dense import MlpPass, as_floats
from rlx.algorithms.cpu.networks.kernels import Pointer, ffi, floats

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_integers = partial(ffi.from_buffer, ffi.typeof("int64_t[]"))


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
        """Return the log-probabilities of `evaluate`."""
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
        self._sizes_pointer = _integers(self._sizes)
        starts = self._sizes.cumsum() - self._sizes
        self._choices = list(zip(starts.tolist(), self._sizes.tolist(), strict=True))
        self._exponential_noise = Noise(torch.Tensor.exponential_)
        self._library = kernels.library()

    def sample(self, actor: MlpPass, masks: np.ndarray | None) -> np.ndarray:
        (rows, width), legal = actor.outputs.shape, _masks_pointer(masks, actor)
        actions = np.empty((len(self._choices), rows), np.int64)
        for choice, (start, size) in enumerate(self._choices):
            # These are the draws that torch.multinomial makes.
            noise = floats(self._exponential_noise((rows, size)))
            chosen = _integers(actions[choice])
            self._library.categorical_sample(
                actor.outputs_pointer, legal, rows, width, start, size, noise, chosen
            )
        return np.ascontiguousarray(actions.T)

    def evaluate(self, actor: MlpPass, actions: np.ndarray, masks: np.ndarray | None) -> Likelihood:
        (rows, width), n_choices = actor.outputs.shape, len(self._choices)
        taken = _integers(np.ascontiguousarray(actions, np.int64).reshape(rows, n_choices))
        legal, log_probs = _masks_pointer(masks, actor), np.empty(rows, np.float32)
        softmax = floats(np.empty((2, rows, width), np.float32))
        batch = self._sizes_pointer, n_choices, legal, taken, rows, width, softmax
        entropy = self._library.categorical_forward(
            *batch, actor.outputs_pointer, floats(log_probs)
        )
        if entropy < 0:
            raise ValueError("An action in the rollout buffer lies outside the action space.")

        def backward(log_prob_grad: np.ndarray, entropy_grad: float) -> np.ndarray:
            self._library.categorical_backward(
                *batch, as_floats(log_prob_grad, rows), entropy_grad, actor.output_grad_pointer
            )
            return actor.output_grad

        return Likelihood(log_probs, entropy, backward)


def _masks_pointer(masks: np.ndarray | None, actor: MlpPass) -> Pointer:
    if masks is None:
        return ffi.NULL
    return ffi.from_buffer("bool[]", np.ascontiguousarray(masks, bool).reshape(actor.outputs.shape))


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
        self.log_std = log_std
        self._log_std, self._log_std_grad = floats(log_std), floats(log_std_grad)
        self._noise, self._library = Noise(), kernels.library()

    def sample(self, actor: MlpPass, masks: np.ndarray | None) -> np.ndarray:
        rows, action_dim = shape = actor.outputs.shape
        noise, actions = floats(self._noise(shape)), np.empty(shape, np.float32)
        self._library.gaussian_sample(
            actor.outputs_pointer, self._log_std, noise, rows, action_dim, floats(actions)
        )
        return actions

    def evaluate(self, actor: MlpPass, actions: np.ndarray, masks: np.ndarray | None) -> Likelihood:
        rows, action_dim = actor.outputs.shape
        taken, log_probs = as_floats(actions, rows * action_dim), np.empty(rows, np.float32)
        batch = actor.outputs_pointer, self._log_std, taken, rows, action_dim
        entropy = self._library.gaussian_forward(*batch, floats(log_probs))

        def backward(log_prob_grad: np.ndarray, entropy_grad: float) -> np.ndarray:
            grad = as_floats(log_prob_grad, rows)
            self._library.gaussian_backward(
                *batch, grad, entropy_grad, actor.output_grad_pointer, self._log_std_grad
            )
            return actor.output_grad

        return Likelihood(log_probs, entropy, backward)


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
