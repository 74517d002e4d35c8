"""Action distributions on NumPy arrays, with their gradients.

Noise comes from torch's global generator, in the order in which SB3 draws it. One seed therefore
gives the same actions with and without the fast paths, until rounding errors add up.
"""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution

from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.dense import MlpPass, as_floats
from rlx.algorithms.cpu.networks.kernels import Pointer, ffi, floats

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
# The logit that sb3-contrib gives an illegal action.
_MASKED_LOGIT = np.float32(-1e8)
# Noise is drawn ahead for as many steps as have about this many values together.
_VALUES_AHEAD = 4096
# From this size on, torch draws normal noise by another method.
_MIN_VECTORISED_DRAW = 16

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

    def drawing_ahead(self, n_steps: int, rows: int) -> AbstractContextManager[None]:
        """Let `sample` draw its noise early, inside a block that calls it `n_steps` times.

        The noise is the same, provided that the block changes no weights, and that nothing else in
        it uses torch's generator.
        """
        return contextlib.nullcontext()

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


class _AdditiveNoise(Distribution):
    """A distribution that samples by adding noise, which does not depend on the actor's outputs.

    Between two steps of an environment, the processor's caches lose most of torch's code. A small
    draw then takes five times as long as it does in a row of draws.
    """

    _noise_ahead: Iterator[np.ndarray] | None = None

    def __init__(self, width: int) -> None:
        self._width = width

    @abstractmethod
    def _draw_noise(self, n_steps: int, rows: int) -> np.ndarray:
        """Return noise of the shape (n_steps, rows, width), from SB3's draws for those steps."""

    @contextlib.contextmanager
    def drawing_ahead(self, n_steps: int, rows: int) -> Iterator[None]:
        at_once = max(1, _VALUES_AHEAD // (rows * self._width))
        counts = (min(at_once, n_steps - step) for step in range(0, n_steps, at_once))
        self._noise_ahead = chain.from_iterable(self._draw_noise(n, rows) for n in counts)
        try:
            yield
        finally:
            self._noise_ahead = None

    def _next_noise(self, rows: int) -> np.ndarray:
        if self._noise_ahead is None:
            return self._draw_noise(1, rows)[0]
        return next(self._noise_ahead)


class Categorical(_AdditiveNoise):
    """One or more discrete choices with `sizes` options each. Their logits lie side by side."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__(int(sum(sizes)))
        self._sizes = _integers(np.array(sizes, np.int64))
        ends = np.cumsum(sizes).tolist()
        self._columns = [slice(start, end) for start, end in pairwise([0, *ends])]
        self._exponential_noise = Noise(torch.Tensor.exponential_)
        self._library = kernels.library()

    def sample(self, actor: MlpPass, masks: np.ndarray | None) -> np.ndarray:
        logits = actor.outputs
        if masks is not None:
            logits = np.where(masks, logits, _MASKED_LOGIT)
            # If no option is legal, this shift keeps the noise from being rounded away.
            for columns in self._columns:
                logits[:, columns] -= logits[:, columns].max(axis=1, keepdims=True)
        scores = logits - self._next_noise(len(logits))  # the Gumbel-max trick
        if len(self._columns) == 1:
            return scores.argmax(axis=1, keepdims=True)
        actions = np.empty((len(scores), len(self._columns)), np.int64)
        for choice, columns in enumerate(self._columns):
            actions[:, choice] = scores[:, columns].argmax(axis=1)
        return actions

    def _draw_noise(self, n_steps: int, rows: int) -> np.ndarray:
        # These are the draws that torch.multinomial makes.
        noise = np.empty((n_steps, rows, self._width), np.float32)
        for step in range(n_steps):
            for columns in self._columns:
                shape = rows, columns.stop - columns.start
                noise[step, :, columns] = self._exponential_noise(shape)
        return np.log(noise)

    def evaluate(self, actor: MlpPass, actions: np.ndarray, masks: np.ndarray | None) -> Likelihood:
        (rows, width), n_choices = actor.outputs.shape, len(self._columns)
        taken = _integers(np.ascontiguousarray(actions, np.int64).reshape(rows, n_choices))
        legal, log_probs = _masks_pointer(masks, actor), np.empty(rows, np.float32)
        softmax = floats(np.empty((2, rows, width), np.float32))
        batch = self._sizes, n_choices, legal, taken, rows, width, softmax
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


class Gaussian(_AdditiveNoise):
    """A diagonal Gaussian. The actor gives its means, and `log_std` is a learned parameter."""

    def __init__(self, log_std: np.ndarray, log_std_grad: np.ndarray) -> None:
        super().__init__(len(log_std))
        self.log_std = log_std
        self._log_std, self._log_std_grad = floats(log_std), floats(log_std_grad)
        self._noise, self._library = Noise(), kernels.library()

    def sample(self, actor: MlpPass, masks: np.ndarray | None) -> np.ndarray:
        return actor.outputs + self._next_noise(len(actor.outputs))

    def _draw_noise(self, n_steps: int, rows: int) -> np.ndarray:
        std, shape = np.exp(self.log_std), (rows, self._width)
        if n_steps > 1 and rows * self._width < _MIN_VECTORISED_DRAW:
            # torch fills a tensor with gaps value by value, as it does each of these small ones.
            return torch.empty(n_steps, *shape, 2)[..., 0].normal_().numpy() * std
        noise = np.empty((n_steps, *shape), np.float32)
        for step in range(n_steps):
            noise[step] = self._noise(shape)
        return noise * std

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
