"""Distributions of returns on NumPy arrays. `rlx/agents/categorical.py` is the same in torch."""

import numpy as np

from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.dense import as_floats
from rlx.algorithms.cpu.networks.kernels import floats


def softmax_and_mean(logits: np.ndarray, atoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the probabilities and the mean of each distribution along the last axis."""
    probabilities, means = (
        np.empty(logits.shape, np.float32),
        np.empty(logits.shape[:-1], np.float32),
    )
    kernels.library().softmax_and_mean(
        as_floats(logits, means.size * len(atoms)),
        means.size,
        floats(atoms),
        len(atoms),
        floats(probabilities),
        floats(means),
    )
    return probabilities, means


def project(
    probabilities: np.ndarray, atoms: np.ndarray, rewards: np.ndarray, discounts: np.ndarray
) -> np.ndarray:
    """Return the distribution of `rewards + discounts * Z` on the atoms, for each row."""
    rows, projected = len(probabilities), np.empty(probabilities.shape, np.float32)
    kernels.library().project_distributions(
        as_floats(probabilities, rows * len(atoms)),
        rows,
        floats(atoms),
        len(atoms),
        as_floats(rewards, rows),
        as_floats(discounts, rows),
        floats(projected),
    )
    return projected


def cross_entropy(logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's loss, and the gradient of that loss with respect to the row's logits."""
    losses, grad = np.empty(len(targets), np.float32), np.empty(targets.shape, np.float32)
    kernels.library().cross_entropy_loss(
        as_floats(logits, targets.size),
        floats(targets),
        *targets.shape,
        floats(losses),
        floats(grad),
    )
    return losses, grad
