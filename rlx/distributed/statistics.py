"""Sharing VecNormalize's running means and variances among ranks."""

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecNormalize

Moments = tuple[np.ndarray, np.ndarray, float]  # mean, variance, count


def moments(normalizer: VecNormalize | None) -> list[Moments]:
    """Return a copy of each running mean, variance and count of a normaliser."""
    return [
        (running.mean.copy(), running.var.copy(), running.count)
        for running in estimators(normalizer)
    ]


def set_moments(normalizer: VecNormalize | None, values: list[Moments]) -> None:
    """Load what `moments` or `add_sums` returned."""
    for running, (mean, variance, count) in zip(estimators(normalizer), values, strict=True):
        running.mean, running.var, running.count = mean, variance, count


def sums_since(base: list[Moments], now: list[Moments]) -> np.ndarray:
    """Return the count, sum and sum of squares of the samples seen since `base`.

    The sums of several ranks can be added up. They are taken about the mean of `base`, so that a
    large mean costs no precision.
    """
    sums = [np.zeros(0)]
    for (old_mean, old_variance, old_count), (mean, variance, count) in zip(base, now, strict=True):
        shift = mean - old_mean
        squares = count * (variance + shift**2) - old_count * old_variance
        sums += [np.array([count - old_count]), np.ravel(count * shift), np.ravel(squares)]
    return np.concatenate(sums)


def add_sums(current: list[Moments], base: list[Moments], sums: np.ndarray) -> list[Moments]:
    """Return the moments of `current` together with the samples of `sums_since(base, ...)`."""
    result = []
    for (mean, variance, count), (origin, _, _) in zip(current, base, strict=True):
        added, total, squares, sums = np.split(sums, np.cumsum([1, origin.size, origin.size]))
        offset, new_count = mean - origin, count + float(added[0])
        shift = (count * offset + total.reshape(origin.shape)) / new_count
        spread = (count * (variance + offset**2) + squares.reshape(origin.shape)) / new_count
        result.append((origin + shift, np.maximum(spread - shift**2, 0.0), new_count))
    return result


def estimators(normalizer: VecNormalize | None) -> list[RunningMeanStd]:
    """Return a normaliser's running statistics: of the return, and of each observed part."""
    if normalizer is None:
        return []
    observed = normalizer.obs_rms if normalizer.norm_obs else {}
    return [normalizer.ret_rms, *(observed.values() if isinstance(observed, dict) else [observed])]
