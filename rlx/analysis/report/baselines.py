"""The rows of a report for baselines. Their fields are keys of `rlx report format=json`."""

import math
import statistics
from dataclasses import dataclass

from rlx.analysis.baselines import Baseline, Split
from rlx.analysis.grouping import Group
from rlx.analysis.report.statistics import Estimate
from rlx.analysis.text import Mark, printable


@dataclass(frozen=True)
class PairedDifference:
    """One configuration's return minus a baseline's, on the same episodes."""

    configuration: str
    split: Split
    baseline_score: float  # on the episodes of this configuration's runs
    difference: Estimate  # with Student's 95% interval
    over: str  # the sample of that interval: "runs", or the "episodes" of a single run
    size: int
    verdict: str
    capped: int  # the episodes, of either side, that eval.max_steps cut


@dataclass(frozen=True)
class BaselineSummary:
    """The result of one rule: the mean and the standard deviation over its seeds."""

    name: str
    label: str
    seeds: int
    evaluation: float | None
    evaluation_std: float | None
    evaluation_capped: int
    test: float | None
    test_std: float | None
    test_capped: int
    differences: list[PairedDifference]
    mark: Mark | None = None


def summarise_baseline(baseline: Baseline, split: Split) -> BaselineSummary:
    """Summarise a rule, with each group's difference from it on the episodes of `split`."""
    evaluations, tests = baseline.means("eval"), baseline.means("test")
    differences = (_paired_difference(baseline, group, split) for group in baseline.groups)
    return BaselineSummary(
        name=printable(baseline.name),
        label=baseline.label,
        seeds=max(len(evaluations), len(tests)),
        evaluation=statistics.fmean(evaluations) if evaluations else None,
        evaluation_std=statistics.stdev(evaluations) if len(evaluations) > 1 else None,
        evaluation_capped=sum(own.capped for own in baseline.returns("eval").values()),
        test=statistics.fmean(tests) if tests else None,
        test_std=statistics.stdev(tests) if len(tests) > 1 else None,
        test_capped=sum(own.capped for own in baseline.returns("test").values()),
        differences=list(filter(None, differences)),
    )


def _paired_difference(baseline: Baseline, group: Group, split: Split) -> PairedDifference | None:
    if not (difference := baseline.difference_of(group, split)):
        return None
    own = Baseline(baseline.name, [group])
    mean, low, high = difference.estimate
    has_interval = not math.isnan(low)
    verdict = f"{group.label} {difference.estimate.verdict} {printable(baseline.name)}"
    return PairedDifference(
        configuration=group.label,
        split=split,
        baseline_score=statistics.fmean(own.means(split)),
        difference=Estimate(mean, low, high) if has_interval else Estimate(mean),
        over=difference.over,
        size=difference.size,
        verdict=verdict if has_interval else "too few episodes to tell",
        capped=sum(
            played.policy.capped + played.baselines[baseline.name].capped
            for played in own.comparisons(split).values()
        ),
    )
