"""Which scores a table marks: the best, and those that are not clearly worse."""

import statistics
from collections.abc import Mapping, Sequence

from rlx.analysis.baselines import Baseline, Split
from rlx.analysis.grouping import Group
from rlx.analysis.report.statistics import (
    SIGNIFICANCE,
    Estimate,
    can_tell_apart,
    p_value,
    probability_of_improvement,
)
from rlx.analysis.text import Mark
from rlx.runs.final_scores import Verdict


def mark_scores(
    groups: Sequence[Group],
    scores: Mapping[str, list[float]],
    baselines: Sequence[Baseline],
    split: Split,
) -> dict[str, Mark]:
    """Return marks by label for one environment. `scores` has each group's independent runs.

    The best is the highest mean, since that is the number which the marked cells show.
    """
    rules = {baseline.label: baseline for baseline in baselines if baseline.means(split)}
    runs = {group.label: group for group in groups if scores[group.label]}
    means = {label: statistics.fmean(scores[label]) for label in runs}
    means |= {label: statistics.fmean(rule.means(split)) for label, rule in rules.items()}
    if len(means) < 2:
        return {}
    best = max(means, key=means.__getitem__)

    def may_be_as_good(label: str) -> bool:
        if best in runs and label in runs:
            return not _is_clearly_better(scores[best], scores[label])
        if best in runs:
            lead, worse_if = rules[label].difference_of(runs[best], split), Verdict.BEATS
        elif label in runs:
            lead, worse_if = rules[best].difference_of(runs[label], split), Verdict.LOSES
        else:
            lead, worse_if = rules[best].difference_from(rules[label], split), Verdict.BEATS
        return lead is not None and lead.estimate.verdict is not worse_if

    return {
        label: Mark.BEST if mean == means[best] else Mark.NOT_CLEARLY_WORSE
        for label, mean in means.items()
        if mean == means[best] or may_be_as_good(label)
    }


def _is_clearly_better(first: list[float], second: list[float]) -> bool:
    is_significant = (
        can_tell_apart(len(first), len(second)) and p_value(first, second) < SIGNIFICANCE
    )
    return is_significant and probability_of_improvement(first, second).value > 0.5


def mark_estimates(estimates: Sequence[Estimate], *, lower_is_better: bool) -> dict[int, Mark]:
    """Return marks by index. An estimate is clearly worse if its interval misses the best's."""
    if len(estimates) < 2:
        return {}
    best = (min if lower_is_better else max)(estimates, key=lambda estimate: estimate.value)
    return {
        index: Mark.BEST if estimate.value == best.value else Mark.NOT_CLEARLY_WORSE
        for index, estimate in enumerate(estimates)
        if estimate.value == best.value or not _are_apart(estimate, best)
    }


def _are_apart(first: Estimate, second: Estimate) -> bool:
    if first.low is None or first.high is None or second.low is None or second.high is None:
        return False
    return first.high < second.low or second.high < first.low
