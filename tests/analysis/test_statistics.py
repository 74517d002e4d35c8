import numpy as np
import pytest

from rlx.analysis.curves import smooth
from rlx.analysis.diagnosis import find_collapse
from rlx.analysis.report.comparison import first_reaching
from rlx.analysis.report.statistics import (
    Estimate,
    can_tell_apart,
    censored_median,
    interquartile_mean,
    p_value,
    probability_of_improvement,
)


def test_the_iqm_ignores_the_outer_quarters():
    assert interquartile_mean([1000, 1, 2, 3, 4, 5, 6, -1000]).value == 3.5
    assert interquartile_mean([7]) == Estimate(7)
    assert interquartile_mean([7, 7, 7]) == Estimate(7, 7, 7)
    # A quarter of the resamples of two runs is one run twice.
    assert interquartile_mean([0, 10]) == Estimate(5, 0, 10)


def test_the_interval_of_a_normal_sample_has_the_width_that_theory_gives():
    from scipy.stats import norm

    sample = norm.ppf((np.arange(200) + 0.5) / 200)
    estimate = interquartile_mean(list(sample))
    # The 25% trimmed mean of a standard normal has the asymptotic variance 1.195 / n.
    half_width = 1.96 * np.sqrt(1.195 / 200)
    assert (estimate.low, estimate.high) == pytest.approx((-half_width, half_width), rel=0.06)
    assert interquartile_mean(list(sample[::-1])) == estimate


@pytest.mark.parametrize(
    ("first", "second", "chance"),
    [([3, 4], [1, 2], 1), ([1, 2], [3, 4], 0), ([5, 5], [5, 5], 0.5), ([1, 3, 5], [2, 3], 3.5 / 6)],
)
def test_the_probability_of_improvement_counts_wins_and_half_the_ties(first, second, chance):
    estimate = probability_of_improvement(first, second)
    assert estimate.value == pytest.approx(chance)
    assert estimate.low <= estimate.value <= estimate.high


def test_significance_needs_four_seeds_a_side():
    assert p_value([4, 5, 6], [1, 2, 3]) == pytest.approx(2 / 20)
    assert p_value([5, 6, 7, 8], [1, 2, 3, 4]) == pytest.approx(2 / 70)
    assert p_value([1, 1], [1, 1]) == 1
    assert [can_tell_apart(*runs) for runs in ((3, 3), (4, 4), (1, 100))] == [False, True, False]


def test_runs_that_never_reach_the_target_count_in_the_median():
    assert censored_median([10, 30, None]) == 30
    assert censored_median([10, None, None]) is None


def test_a_lucky_first_episode_does_not_reach_the_target():
    scores = smooth(np.array([100.0, 0, 0, 0, 50, 50, 50]), 3)
    assert first_reaching(scores, 50, 3) == 6
    assert first_reaching(scores, 51, 3) is None
    assert first_reaching(smooth(np.full(10, 0.1), 10), 0.1, 10) == 9


def test_a_collapse_is_told_from_noise():
    noise = np.random.default_rng(0).normal(0, 30, (50, 3000))
    learning = np.minimum(np.arange(3000), 1000) / 2 - 600
    assert not any(
        find_collapse(returns, 100) or find_collapse(returns + learning, 100) for returns in noise
    )
    fallen = np.where(np.arange(3000) < 2500, learning, -550) + noise[0]
    assert find_collapse(fallen, 100) == pytest.approx((-100, -550), abs=15)
