"""Statistics for the few seeds that a study can afford.

The interquartile mean (IQM), the probability of improvement and the stratified bootstrap follow
Agarwal et al., "Deep Reinforcement Learning at the Edge of the Statistical Precipice" (2021).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

SIGNIFICANCE = 0.05
ENOUGH_SEEDS = 5

# Samples of scores that are resampled separately, such as one for each environment. The last axis
# of each array runs over the runs.
Strata = Sequence[np.ndarray]


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% percentile-bootstrap interval. A single run gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None


def stratified_bootstrap(
    statistic: Callable[[Strata], np.ndarray], strata: Sequence[ArrayLike], resamples: int = 10_000
) -> Estimate:
    """Estimate a statistic, with an interval from resampling the runs within each stratum."""
    # Sorted and seeded, so that the same runs always give the same report.
    samples = [np.sort(np.asarray(stratum, float)) for stratum in strata]
    value = float(statistic(samples))
    if min(map(len, samples)) < 2:
        return Estimate(value)
    low, high = stats.bootstrap(
        samples,
        lambda *resampled, axis: statistic(resampled),
        n_resamples=resamples,
        method="percentile",
        vectorized=True,
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(value, float(low), float(high))


def interquartile_mean(scores: Sequence[float]) -> Estimate:
    """Estimate the mean of the middle half of the scores."""
    return stratified_bootstrap(lambda strata: stats.trim_mean(strata[0], 0.25, axis=-1), [scores])


def probability_of_improvement(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """Estimate the chance that a run of `first` beats a run of `second`. A tie counts half."""
    n, m = len(first), len(second)

    def share_of_wins(strata: Strata) -> np.ndarray:
        ranks = stats.rankdata(np.concatenate(strata, axis=-1), axis=-1)
        return (ranks[..., :n].sum(axis=-1) - n * (n + 1) / 2) / (n * m)

    return stratified_bootstrap(share_of_wins, [first, second])


def p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """Return the p-value of the two-sided Mann-Whitney U test."""
    if len({*first, *second}) == 1:
        return 1.0
    return float(stats.mannwhitneyu(first, second).pvalue)


def can_tell_apart(first_runs: int, second_runs: int) -> bool:
    """Return True if that test can be significant with so many runs. With 3 against 3 it cannot."""
    smallest_p = 2 / math.comb(first_runs + second_runs, first_runs)
    return min(first_runs, second_runs) >= 3 and smallest_p < SIGNIFICANCE


def censored_median(values: Sequence[float | None]) -> float | None:
    """Return the median, where None stands for infinity, as for a target that was never reached."""
    median = np.median([np.inf if value is None else value for value in values])
    return float(median) if np.isfinite(median) else None


# In the statistics across environments, each environment weighs the same however many runs it has.


def mean_over(strata: Strata) -> np.ndarray:
    """Return the mean of the environments' means."""
    return np.mean([scores.mean(axis=-1) for scores in strata], axis=0)


def median_over(strata: Strata) -> np.ndarray:
    """Return the median of the environments' means."""
    return np.median([scores.mean(axis=-1) for scores in strata], axis=0)


def optimality_gap(strata: Strata) -> np.ndarray:
    """Return how far the runs fall short of a score of 1, on average."""
    return 1 - mean_over([np.minimum(scores, 1) for scores in strata])


def iqm_over(strata: Strata) -> np.ndarray:
    """Return the weighted mean of the middle half of all runs."""
    scores = np.concatenate(strata, axis=-1)
    sizes = np.array([stratum.shape[-1] for stratum in strata])
    weights = np.repeat(1 / sizes, sizes)
    order = np.argsort(scores, axis=-1)
    cumulative = np.cumsum(weights[order], axis=-1)
    # As in SciPy, the quarter that is trimmed from each end is a whole number of runs.
    trimmed = len(weights) // 4 / len(weights) * len(strata)
    kept = np.diff(cumulative.clip(trimmed, len(strata) - trimmed), prepend=trimmed, axis=-1)
    return (np.take_along_axis(scores, order, -1) * kept).sum(axis=-1) / kept.sum(axis=-1)
