"""Configurations compared over their seeds, one environment at a time."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rlx.analysis.data.grouping import Group, differing_settings, group_runs, setting_text
from rlx.analysis.data.loading import Run
from rlx.analysis.options import ReportOptions
from rlx.analysis.report.run_summary import RunSummary, summarise_run
from rlx.analysis.report.statistics import (
    SIGNIFICANCE,
    Estimate,
    can_tell_apart,
    censored_median,
    interquartile_mean,
    p_value,
    probability_of_improvement,
)
from rlx.analysis.text import counted, short_number

ENOUGH_SEEDS = 5
_MOST_GROUPS_PAIRED = 5


@dataclass(frozen=True)
class TargetSummary:
    """How many runs of a group reached the target score, and how soon."""

    reached: int
    never_reached: int
    median_steps: float | None  # None when the median run never reached it
    median_seconds: float | None


@dataclass(frozen=True)
class GroupSummary:
    """The scores of one configuration over its seeds."""

    label: str
    settings: dict[str, Any]  # those that differ within the environment
    final_score: float | None
    final_score_std: float | None
    iqm: Estimate | None
    steps_per_second: float | None
    target: TargetSummary | None
    too_few_seeds: bool
    runs: list[RunSummary]
    success_rate: float | None = None  # the mean over its runs

    @property
    def scores(self) -> list[float]:
        """The final score of each run that has one."""
        return [run.final_score for run in self.runs if run.final_score is not None]


@dataclass(frozen=True)
class Comparison:
    """Whether one configuration beats another, and how sure that is."""

    first: str
    second: str
    probability_of_improvement: Estimate
    p_value: float
    verdict: str


@dataclass(frozen=True)
class EnvironmentReport:
    """The groups and comparisons of one environment."""

    environment: str | None
    groups: list[GroupSummary]  # best first
    comparisons: list[Comparison]
    notes: list[str]


@dataclass(frozen=True)
class Report:
    """All that `rlx report` has found."""

    window: int
    target: float | None
    environments: list[EnvironmentReport]


def build_report(runs: Sequence[Run], options: ReportOptions) -> Report:
    """Summarise and compare the runs, environment by environment."""
    by_environment: dict[str | None, list[Group]] = {}
    for group in group_runs(runs, options.by):
        by_environment.setdefault(group.environment, []).append(group)
    reports = [_environment_report(groups, options) for groups in by_environment.values()]
    return Report(options.window, options.target, reports)


def _environment_report(groups: list[Group], options: ReportOptions) -> EnvironmentReport:
    keys = differing_settings([run for group in groups for run in group.runs])
    summaries = [_summarise_group(group, keys, options) for group in groups]
    notes = [note for pair in zip(groups, summaries, strict=True) for note in _group_notes(*pair)]
    summaries.sort(key=lambda group: -group.iqm.value if group.iqm else float("inf"))
    scored = [group for group in summaries if group.scores]
    pairs = list(itertools.combinations(scored, 2))
    if len(scored) > _MOST_GROUPS_PAIRED:
        pairs = pairs[: len(scored) - 1]
    notes = _study_notes(scored) + notes
    if groups[0].environment is None and sum(len(group.runs) for group in groups) > 1:
        notes.insert(0, "These logs name no environment; they are taken to share one.")
    comparisons = [_compare(*pair) for pair in pairs]
    return EnvironmentReport(groups[0].environment, summaries, comparisons, notes)


def _summarise_group(group: Group, keys: list[str], options: ReportOptions) -> GroupSummary:
    runs = [summarise_run(run, options.window, options.target) for run in group.runs]
    scores = [run.final_score for run in runs if run.final_score is not None]
    speeds = [run.steps_per_second for run in runs if run.steps_per_second]
    rates = [run.success_rate for run in runs if run.success_rate is not None]
    return GroupSummary(
        label=group.label,
        settings=_settings(group, keys),
        final_score=statistics.mean(scores) if scores else None,
        final_score_std=statistics.stdev(scores) if len(scores) > 1 else None,
        iqm=interquartile_mean(scores) if scores else None,
        steps_per_second=statistics.median(speeds) if speeds else None,
        target=None if options.target is None else _summarise_target(runs),
        too_few_seeds=len(scores) < ENOUGH_SEEDS,
        runs=runs,
        success_rate=statistics.mean(rates) if rates else None,
    )


def _settings(group: Group, keys: list[str]) -> dict[str, Any]:
    settings = {}
    for key in keys:
        values = {setting_text(run, key): run.settings.get(key) for run in group.runs}
        if any(key in run.settings for run in group.runs):
            settings[key] = next(iter(values.values())) if len(values) == 1 else " | ".join(values)
    return settings


def _summarise_target(runs: list[RunSummary]) -> TargetSummary:
    reached = sum(run.steps_to_target is not None for run in runs)
    return TargetSummary(
        reached=reached,
        never_reached=len(runs) - reached,
        median_steps=censored_median([run.steps_to_target for run in runs]),
        median_seconds=censored_median([run.seconds_to_target for run in runs]),
    )


def _compare(first: GroupSummary, second: GroupSummary) -> Comparison:
    chance = probability_of_improvement(first.scores, second.scores)
    p = p_value(first.scores, second.scores)
    if not can_tell_apart(len(first.scores), len(second.scores)):
        # The bootstrap would call a clean sweep of two seeds certain.
        chance, verdict = dataclasses.replace(chance, low=None, high=None), "too few seeds to tell"
    elif p < SIGNIFICANCE:
        verdict = f"{(first if chance.value > 0.5 else second).label} is better"
    else:
        verdict = "no clear difference"
    return Comparison(first.label, second.label, chance, p, verdict)


def _study_notes(groups: list[GroupSummary]) -> list[str]:
    notes = []
    if few := [group for group in groups if group.too_few_seeds]:
        which = "; ".join(group.label for group in few)
        notes.append(
            f"Too few seeds{'' if len(few) == len(groups) else f' for {which}'}: intervals over "
            f"fewer than {ENOUGH_SEEDS} runs are too narrow to trust. Run more seeds."
        )
    finished = [run for group in groups for run in group.runs if "unfinished" not in run.flags]
    lengths = [run.timesteps for run in finished if run.episodes]
    if lengths and min(lengths) < 0.8 * max(lengths):
        span = f"{short_number(min(lengths))} to {short_number(max(lengths))}"
        notes.append(f"The runs differ in length ({span} steps), and so do their chances to learn.")
    return notes


def _group_notes(group: Group, summary: GroupSummary) -> list[str]:
    notes = []
    seeds = [str(run.seed) for run in summary.runs if run.seed is not None]
    if len(set(seeds)) < len(seeds) and not differing_settings(group.runs):
        shared = f"{counted(len(seeds), 'run')} share {counted(len(set(seeds)), 'seed')}"
        notes.append(f"{group.label}: {shared}, so they are not independent.")
    flagged: dict[str, list[str]] = {}
    for run in summary.runs:
        for flag in run.flags.values():
            flagged.setdefault(flag, []).append(run.name)
    for flag, names in flagged.items():
        runs = f"run{'s' * (len(names) > 1)} {', '.join(names)}"
        notes.append(
            f"{group.label}, {runs}: {flag}."
            if names != [group.label]
            else f"{group.label}: {flag}."
        )
    return notes
