"""Statistics over the few seeds that a study can afford.

The interquartile mean, the probability of improvement and the stratified bootstrap follow Agarwal
et al., "Deep Reinforcement Learning at the Edge of the Statistical Precipice" (2021).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

SIGNIFICANCE = 0.05
ENOUGH_SEEDS = 5
_RESAMPLES = 10_000


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% percentile-bootstrap interval, which needs two runs."""

    value: float
    low: float | None = None
    high: float | None = None


def trimmed_mean(scores: Sequence[float]) -> float:
    """The interquartile mean, with no interval."""
    return float(stats.trim_mean(scores, 0.25))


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


# Scores across environments come as an array for each, whose last axis counts its runs. Every
# environment weighs the same, however many runs it has.
Strata = Sequence[np.ndarray]


def mean_over(strata: Strata) -> np.ndarray:
    """The mean of the environments' means."""
    return np.mean([each.mean(axis=-1) for each in strata], axis=0)


def median_over(strata: Strata) -> np.ndarray:
    """The median of the environments' means."""
    return np.median([each.mean(axis=-1) for each in strata], axis=0)


def optimality_gap(strata: Strata) -> np.ndarray:
    """How far the runs fall short of 1, on average."""
    return 1 - mean_over([np.minimum(each, 1) for each in strata])


def iqm_over(strata: Strata) -> np.ndarray:
    """The mean of the middle half of all runs."""
    scores = np.concatenate(strata, axis=-1)
    weights = np.concatenate([np.full(each.shape[-1], 1 / each.shape[-1]) for each in strata])
    order = np.argsort(scores, axis=-1)
    ranked, ends = np.take_along_axis(scores, order, -1), np.cumsum(weights[order], axis=-1)
    # As in SciPy, the quarter that is cut is a whole number of runs.
    cut = len(weights) // 4 / len(weights) * len(strata)
    kept = np.diff(ends.clip(cut, len(strata) - cut), prepend=cut, axis=-1)
    return (ranked * kept).sum(axis=-1) / kept.sum(axis=-1)


def stratified_bootstrap(
    statistic: Callable[[Strata], np.ndarray], strata: Strata, resamples: int = _RESAMPLES
) -> Estimate:
    """A statistic, with its interval from resampling the runs within each environment."""
    strata = [np.sort(each) for each in strata]
    value, rng = float(statistic(strata)), np.random.default_rng(0)
    if min(map(len, strata)) < 2:
        return Estimate(value)
    drawn = [rng.choice(each, (resamples, len(each))) for each in strata]
    return Estimate(value, *map(float, np.percentile(statistic(drawn), [2.5, 97.5])))
