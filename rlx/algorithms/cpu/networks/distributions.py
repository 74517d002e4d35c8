"""Action distributions on NumPy arrays, with their gradients.

Noise comes from torch's global generator, drawn as SB3 draws it: one seed gives the same actions
with and without the fast paths, until rounding errors add up.
"""

import math
from collections.abc import Callable

import numpy as np
import torch

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

# Takes the gradients of each log-probability and of the mean entropy; gives that of the outputs.
Backward = Callable[[np.ndarray, float], np.ndarray]


def normal_noise(shape: tuple[int, ...]) -> np.ndarray:
    """Standard normal draws from torch's generator."""
    return torch.randn(shape).numpy()


class Categorical:
    """A distribution over discrete actions, for a network whose outputs are logits."""

    def sample(self, logits: np.ndarray) -> np.ndarray:
        """Draw one action for each row."""
        # The race of exponential clocks that torch.multinomial runs, in logarithms.
        clocks = torch.empty(logits.shape).exponential_().numpy()
        return (logits - np.log(clocks)).argmax(axis=1)

    def evaluate(
        self, logits: np.ndarray, actions: np.ndarray
    ) -> tuple[np.ndarray, float, Backward]:
        """Return the log-probabilities of the actions, the mean entropy and the way back."""
        count = len(logits)
        log_probs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
        probs = np.exp(log_probs)
        taken = np.arange(count), actions.ravel()

        def backward(log_prob_gradient: np.ndarray, entropy_gradient: float) -> np.ndarray:
            # First with respect to all the log-probabilities, then through their normalisation.
            gradient = probs * log_probs * (-entropy_gradient / count)
            gradient[taken] += log_prob_gradient
            gradient -= probs * gradient.sum(axis=1, keepdims=True)
            return gradient

        return log_probs[taken], -float(np.vdot(probs, log_probs)) / count, backward


class Gaussian:
    """A diagonal Gaussian whose means are a network's outputs and whose deviations are learnt."""

    def __init__(self, log_std: np.ndarray, log_std_gradient: np.ndarray) -> None:
        self.log_std = log_std
        self._log_std_gradient = log_std_gradient

    def sample(self, means: np.ndarray) -> np.ndarray:
        """Draw one action for each row."""
        return means + normal_noise(means.shape) * np.exp(self.log_std)

    def evaluate(
        self, means: np.ndarray, actions: np.ndarray
    ) -> tuple[np.ndarray, float, Backward]:
        """Return the log-probabilities of the actions, the mean entropy and the way back."""
        std = np.exp(self.log_std)
        scores = (actions.astype(np.float32, copy=False) - means) / std
        squares = scores * scores
        log_normaliser = float(self.log_std.sum()) + len(std) * HALF_LOG_2PI

        def backward(log_prob_gradient: np.ndarray, entropy_gradient: float) -> np.ndarray:
            self._log_std_gradient[:] = np.dot(log_prob_gradient, squares - 1.0) + entropy_gradient
            return log_prob_gradient[:, None] * scores / std

        return -0.5 * squares.sum(axis=1) - log_normaliser, log_normaliser + len(std) / 2, backward
