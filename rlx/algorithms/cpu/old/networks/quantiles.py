"""The quantile Huber loss of QR-DQN and TQC, computed by `c/quantiles.c`."""

import numpy as np

from rlx.algorithms.cpu.old.networks import kernels


def quantile_loss(quantiles: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean loss over all pairs of a row's quantiles and targets, and its gradient.

    `quantiles` may have a leading axis for several critics.
    """
    quantiles, targets = (np.ascontiguousarray(each, np.float32) for each in (quantiles, targets))
    assert quantiles.shape[-2] == len(targets)
    losses, gradient = np.empty_like(quantiles), np.empty_like(quantiles)
    width, pairs = quantiles.shape[-1], quantiles.size * targets.shape[1]
    kernels.library().quantile_losses(
        quantiles, quantiles.size // width, width, targets, *targets.shape, losses, gradient
    )
    return float(losses.sum()) / pairs, gradient / pairs
