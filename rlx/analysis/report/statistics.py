"""Statistics over the few seeds that a study can afford.

The interquartile mean and the probability of improvement follow Agarwal et al., "Deep
Reinforcement Learning at the Edge of the Statistical Precipice" (2021).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

SIGNIFICANCE = 0.05
_RESAMPLES = 10_000


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% percentile-bootstrap interval, which needs two runs."""

    value: float
    low: float | None = None
    high: float | None = None


def interquartile_mean(scores: Sequence[float]) -> Estimate:
    """The mean of the middle half of the scores, with its interval."""
    return _bootstrap(lambda sample, axis: stats.trim_mean(sample, 0.25, axis=axis), scores)


def probability_of_improvement(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """The chance that a run of the first scores above a run of the second; a tie counts half."""

    def share_of_wins(first: np.ndarray, second: np.ndarray, axis: int) -> np.ndarray:
        ranks = stats.rankdata(np.concatenate([first, second], axis=-1), axis=-1)
        n, m = first.shape[-1], second.shape[-1]
        return (ranks[..., :n].sum(axis=-1) - n * (n + 1) / 2) / (n * m)

    return _bootstrap(share_of_wins, first, second)


def p_value(first: Sequence[float], second: Sequence[float]) -> float:
    """The p-value of the two-sided Mann-Whitney U test, which tests that probability."""
    if len({*first, *second}) == 1:
        return 1.0
    return float(stats.mannwhitneyu(first, second).pvalue)


def can_tell_apart(first_runs: int, second_runs: int) -> bool:
    """Whether even a clean sweep by one side would be significant. Three against three is not."""
    clean_sweep = 2 / math.comb(first_runs + second_runs, first_runs)
    return min(first_runs, second_runs) >= 3 and clean_sweep < SIGNIFICANCE


def censored_median(values: Sequence[float | None]) -> float | None:
    """The median, where None is a run that never got there; None if the median run is one."""
    median = np.median([np.inf if value is None else value for value in values])
    return float(median) if np.isfinite(median) else None


def _bootstrap(statistic: Callable[..., np.ndarray], *samples: Sequence[float]) -> Estimate:
    # Sorted and seeded, so that the same runs always give the same report.
    arrays = [np.sort(np.asarray(sample, float)) for sample in samples]
    value = float(statistic(*arrays, axis=-1))
    if min(map(len, arrays)) < 2:
        return Estimate(value)
    low, high = stats.bootstrap(
        arrays,
        statistic,
        n_resamples=_RESAMPLES,
        method="percentile",
        vectorized=True,
        rng=np.random.default_rng(0),
    ).confidence_interval
    return Estimate(value, float(low), float(high))
