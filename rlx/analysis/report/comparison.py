"""Configurations compared over their seeds, one environment at a time."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rlx.analysis.data.grouping import Group, differing_settings, group_runs, setting_text
from rlx.analysis.data.loading import Run, independent
from rlx.analysis.data.quantities import why_missing
from rlx.analysis.options import ReportOptions, Score
from rlx.analysis.report.aggregate import Aggregate, aggregate
from rlx.analysis.report.run_summary import RunSummary, has_scores, summarise_run
from rlx.analysis.report.statistics import (
    ENOUGH_SEEDS,
    SIGNIFICANCE,
    Estimate,
    can_tell_apart,
    censored_median,
    interquartile_mean,
    p_value,
    probability_of_improvement,
    trimmed_mean,
)
from rlx.analysis.text import short_number
from rlx.errors import InputError
from rlx.runs.experiment import lineages

if TYPE_CHECKING:
    from rlx.analysis.report.search import SearchSummary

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
    iqm: Estimate | None  # of the score that is ranked
    steps_per_second: float | None
    target: TargetSummary | None
    too_few_seeds: bool
    runs: list[RunSummary]
    success_rate: float | None = None  # the mean over its runs, as are those below
    evaluation: float | None = None
    evaluation_std: float | None = None
    evaluation_success_rate: float | None = None
    score: float | None = None  # the one that is ranked
    score_std: float | None = None
    independent_runs: int = 0  # of those with a score; runs that share a history are one
    evaluation_capped: int = 0  # the episodes of the last evaluations that eval.max_steps cut

    @property
    def scores(self) -> list[float]:
        """The ranked score of each independent run that has one."""
        return _present(self.runs, "score")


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
    score: Score = "train"
    aggregate: Aggregate | None = None  # across environments
    searches: list["SearchSummary"] = field(default_factory=list)


def build_report(runs: Sequence[Run], options: ReportOptions) -> Report:
    """Summarise and compare the runs, environment by environment."""
    if options.score != "train" and not has_scores(runs, options):
        raise InputError(f"score={options.score}: {why_missing(options.score, '')}")
    groups = group_runs(runs, options.by)
    by_environment: dict[str | None, list[Group]] = {}
    for group in groups:
        by_environment.setdefault(group.environment, []).append(group)
    reports = [_environment_report(each, options) for each in by_environment.values()]
    overall, notes = aggregate(groups, options)
    for section in reports:
        section.notes.extend(notes.get(section.environment, []))
    return Report(options.window, options.target, reports, options.score, overall)


def _environment_report(groups: list[Group], options: ReportOptions) -> EnvironmentReport:
    keys = differing_settings([run for group in groups for run in group.runs])
    summaries = [_summarise_group(group, keys, options) for group in groups]
    notes = [note for pair in zip(groups, summaries, strict=True) for note in _group_notes(*pair)]
    summaries.sort(key=lambda group: -group.iqm.value if group.iqm else float("inf"))
    scored = [group for group in summaries if group.scores]
    pairs = list(itertools.combinations(scored, 2))
    if len(scored) > _MOST_GROUPS_PAIRED:
        pairs = pairs[: len(scored) - 1]
    notes = _disagreement(scored, options.score) + _study_notes(scored) + notes
    if groups[0].environment is None and sum(len(group.runs) for group in groups) > 1:
        notes.insert(0, "These logs name no environment; they are taken to share one.")
    comparisons = [_compare(*pair) for pair in pairs]
    return EnvironmentReport(groups[0].environment, summaries, comparisons, notes)


def _summarise_group(group: Group, keys: list[str], options: ReportOptions) -> GroupSummary:
    runs = [summarise_run(run, options) for run in group.runs]
    scores = _present(runs, "score")
    speeds = [run.steps_per_second for run in runs if run.steps_per_second]

    def mean(name: str) -> float | None:
        return statistics.mean(values) if (values := _present(runs, name)) else None

    def std(name: str) -> float | None:
        return statistics.stdev(values) if len(values := _present(runs, name)) > 1 else None

    return GroupSummary(
        label=group.label,
        settings=_settings(group, keys),
        final_score=mean("final_score"),
        final_score_std=std("final_score"),
        iqm=interquartile_mean(scores) if scores else None,
        steps_per_second=statistics.median(speeds) if speeds else None,
        target=None if options.target is None else _summarise_target(runs),
        too_few_seeds=len(scores) < ENOUGH_SEEDS,
        runs=runs,
        success_rate=mean("success_rate"),
        evaluation=mean("evaluation"),
        evaluation_std=std("evaluation"),
        evaluation_success_rate=mean("evaluation_success_rate"),
        score=mean("score"),
        score_std=std("score"),
        independent_runs=len(scores),
        evaluation_capped=sum(run.evaluation_capped for run in runs),
    )


def _present(runs: list[RunSummary], name: str) -> list[float]:
    """One value for each independent sample: the mean over the runs that share its history."""
    samples = (
        [value for run in shared if (value := getattr(run, name)) is not None]
        for shared in _by_lineage(runs)
    )
    return [statistics.fmean(values) for values in samples if values]


def _by_lineage(runs: list[RunSummary]) -> list[list[RunSummary]]:
    return [[runs[at] for at in places] for places in lineages(run.lineage for run in runs)]


def _disagreement(ranked: list[GroupSummary], score: Score) -> list[str]:
    """A note if training and evaluation put different groups first."""
    others = {
        "train": ("evaluation", "Evaluation", "eval"),
        "eval": ("final_score", "Training", "train"),
    }
    if score not in others or len(ranked) < 2:
        return []
    name, title, other = others[score]
    scores = [_present(group.runs, name) for group in ranked]
    if not all(scores):
        return []
    means = [trimmed_mean(each) for each in scores]
    if means[0] >= max(means):
        return []
    best = ranked[means.index(max(means))].label
    return [f"{title} puts {best} first, not {ranked[0].label}. score={other} ranks by it."]


def _settings(group: Group, keys: list[str]) -> dict[str, Any]:
    settings = {}
    for key in keys:
        values = {setting_text(run, key): run.settings.get(key) for run in group.runs}
        if any(key in run.settings for run in group.runs):
            settings[key] = next(iter(values.values())) if len(values) == 1 else " | ".join(values)
    return settings


def _summarise_target(runs: list[RunSummary]) -> TargetSummary:
    samples = _by_lineage(runs)
    steps = [censored_median([run.steps_to_target for run in each]) for each in samples]
    seconds = [censored_median([run.seconds_to_target for run in each]) for each in samples]
    reached = sum(each is not None for each in steps)
    are_timed = sum(each is not None for each in seconds) == reached
    return TargetSummary(
        reached=reached,
        never_reached=len(samples) - reached,
        median_steps=censored_median(steps),
        median_seconds=censored_median(seconds) if are_timed else None,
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


def _shared_history(runs: list[Run]) -> str:
    records = [run.folder.record for run in runs if run.folder.record]
    if any(record.parent and record.parent.step for record in records):
        return "forks of one run"
    if any(run.settings.get("init") for run in runs):
        return "the weights of init="
    return "the same seed, or copies of one run"


def _group_notes(group: Group, summary: GroupSummary) -> list[str]:
    notes = []
    if group.experiments > 1:
        notes.append(f"{group.label}: by= pools {group.experiments} different experiments here.")
    for shared in (each for each in independent(group.runs) if len(each) > 1):
        notes.append(
            f"{group.label}, runs {', '.join(run.name for run in shared)}: they share a history "
            f"({_shared_history(shared)}), so they are not independent, and count as one."
        )
    flagged: dict[str, list[str]] = {}
    for run in summary.runs:
        diagnoses = {each.kind: str(each).rstrip(".") for each in run.diagnoses}
        for flag in (run.flags | diagnoses).values():
            flagged.setdefault(flag, []).append(run.name)
    for flag, names in flagged.items():
        runs = f"run{'s' * (len(names) > 1)} {', '.join(names)}"
        notes.append(
            f"{group.label}, {runs}: {flag}."
            if names != [group.label]
            else f"{group.label}: {flag}."
        )
    return notes
