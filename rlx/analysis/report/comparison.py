"""Summarising runs, and comparing configurations over their seeds in each environment.

The fields of the dataclasses here are the keys of `rlx report format=json`.
"""

import dataclasses
import itertools
import statistics
import typing
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlx.analysis.baselines import Split, find_baselines
from rlx.analysis.diagnosis import find_collapse
from rlx.analysis.grouping import Group, differing_settings, group_runs, partition, setting_text
from rlx.analysis.labels import apply_labels, label_order, position_in
from rlx.analysis.loading import LoadedRun, by_lineage, why_no_episodes
from rlx.analysis.options import ReportOptions, Score
from rlx.analysis.quantities import Quantities, score_curve, why_no_score
from rlx.analysis.report.aggregate import Aggregate, aggregate
from rlx.analysis.report.baselines import BaselineSummary, summarise_baseline
from rlx.analysis.report.marks import mark_scores
from rlx.analysis.report.search import SearchSummary
from rlx.analysis.report.statistics import (
    ENOUGH_SEEDS,
    SIGNIFICANCE,
    Estimate,
    can_tell_apart,
    censored_median,
    interquartile_mean,
    p_value,
    probability_of_improvement,
)
from rlx.analysis.sb3_logs import AXES
from rlx.analysis.text import CUT, Mark, counted, format_score, printable, short_number
from rlx.config.words import masked_command
from rlx.errors import InputError
from rlx.runs.experiment import lineages
from rlx.runs.record import Diagnosis, Incident, IncidentKind, RunState

# With more groups than this, only the best is compared with each of the others.
_MAX_GROUPS_FOR_ALL_PAIRS = 5


@dataclass(frozen=True)
class RunSummary:
    """The result of one run."""

    name: str
    path: str
    seed: int | None
    state: RunState | None
    episodes: int
    timesteps: int
    final_score: float | None  # the mean return of the last training episodes
    steps_per_second: float | None
    steps_to_target: int | None
    seconds_to_target: float | None
    flags: dict[str, str]  # reasons to doubt the result, by kind, such as "collapsed"
    incidents: list[str]
    command: str | None
    versions: dict[str, str]
    git_commit: str | None
    success_rate: float | None  # over the same episodes as `final_score`
    evaluation: float | None  # the mean return of the last evaluation
    evaluation_success_rate: float | None
    score: float | None  # whichever of the scores is ranked
    diagnoses: list[Diagnosis]
    evaluation_capped: int  # the episodes of the last evaluation that eval.max_steps cut
    experiment: str | None  # equal for runs that are repeats of one another
    lineage: int | None  # equal for runs that share a history
    test: float | None  # the mean return of the chosen policy under test.kwargs
    test_capped: int


@dataclass(frozen=True)
class TargetSummary:
    """How many runs of a group reached the target score, and how soon."""

    reached: int
    never_reached: int
    median_steps: float | None  # None if the median run never reached the target
    median_seconds: float | None


@dataclass(frozen=True)
class GroupSummary:
    """The result of one configuration. Its scores are the means of those in `RunSummary`."""

    label: str
    settings: dict[str, Any]  # only the settings that differ within the environment
    final_score: float | None
    final_score_std: float | None
    iqm: Estimate | None  # of the ranked score
    steps_per_second: float | None
    target: TargetSummary | None
    too_few_seeds: bool
    runs: list[RunSummary]
    success_rate: float | None
    evaluation: float | None
    evaluation_std: float | None
    evaluation_success_rate: float | None
    score: float | None
    score_std: float | None
    independent_runs: int  # the runs with a score, where runs that share a history count as one
    evaluation_capped: int
    test: float | None
    test_std: float | None
    test_capped: int
    mark: Mark | None = None  # how `score` stands among those of the environment

    @property
    def scores(self) -> list[float]:
        """The ranked score of each independent run that has one."""
        return _independent_values(self.runs, "score")

    @property
    def scored_runs(self) -> int:
        """The number of runs that have the ranked score."""
        return sum(run.score is not None for run in self.runs)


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
    groups: list[GroupSummary]  # in the order of labels=, or else best first
    comparisons: list[Comparison]
    notes: list[str]
    baselines: list[BaselineSummary]

    @property
    def title(self) -> str:
        return self.environment or "Unknown environment"


@dataclass(frozen=True)
class Report:
    """Everything that `rlx report` has found."""

    window: int
    target: float | None
    environments: list[EnvironmentReport]
    score: Score
    aggregate: Aggregate | None  # the comparison across environments
    searches: list[SearchSummary] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)  # the names that labels= gave, in its order


def build_report(runs: Sequence[LoadedRun], options: ReportOptions) -> Report:
    """Summarise and compare the runs in each environment, and then across environments."""
    if options.score != "train" and not has_scores(runs, options):
        raise InputError(f"score={options.score}: {why_no_score(options.score)}")
    if all(run.has_only_evaluations for run in runs) and options.score == "train":
        raise InputError(f"score=train: {why_no_episodes(runs[0])}.")
    groups = apply_labels(group_runs(runs, options.by), options.labels)
    by_environment = partition(groups, lambda group: group.environment)
    sections = [_environment_report(own, options) for own in by_environment.values()]
    across_environments, notes = aggregate(groups, options)
    order = label_order(options.labels)
    for section in sections:
        section.notes.extend(notes.get(section.environment, []))
        section.groups.sort(key=lambda group: position_in(order, group.label))
    if across_environments:
        across_environments.groups.sort(key=lambda group: position_in(order, group.label))
    return Report(
        options.window, options.target, sections, options.score, across_environments, labels=order
    )


def has_scores(runs: Sequence[LoadedRun], options: ReportOptions) -> bool:
    """Return True if any of the runs has the kind of score that is ranked."""
    return any(len(score_curve(run, options.score, options.window)[0]) for run in runs)


def _summarise_run(run: LoadedRun, options: ReportOptions) -> RunSummary:
    episodes, record = run.episodes, run.record
    timesteps = int(episodes.timesteps[-1]) if episodes else 0
    seconds = float(episodes.walltime.max(initial=0))
    if record and record.timesteps >= timesteps:
        timesteps, seconds = record.timesteps, record.elapsed or seconds
    elif not (record or episodes):
        timesteps = run.last_step
        seconds = (
            float(run.scalars[AXES["walltime"]][1][-1]) if AXES["walltime"] in run.scalars else 0
        )
    finals = {}
    for kind in typing.get_args(Score):
        _, scores = score_curve(run, kind, options.window)
        finals[kind] = float(scores[-1]) if len(scores) else None
    capped = int(run.evaluations.capped[-1]) if finals["eval"] is not None else 0
    steps_to_target, seconds_to_target = _time_to_target(run, options)
    incidents = [
        printable(f"{incident.kind} at step {incident.step}: {incident.message}")
        for incident in (record.incidents if record else [])
    ]
    return RunSummary(
        name=run.name,
        path=printable(run.folder.path),
        seed=run.settings.get("seed"),
        state=run.state,
        episodes=len(episodes),
        timesteps=timesteps,
        final_score=finals["train"],
        steps_per_second=timesteps / seconds if seconds > 1e-6 else None,
        steps_to_target=steps_to_target,
        seconds_to_target=seconds_to_target,
        flags=_flags(run, timesteps, options.window, capped),
        incidents=incidents + run.problems,
        command=masked_command(record.command) if record else None,
        versions=record.versions if record else {},
        git_commit=record.git_commit if record else None,
        success_rate=finals["success"],
        evaluation=finals["eval"],
        evaluation_success_rate=finals["eval_success"],
        score=finals[options.score],
        diagnoses=record.diagnoses if record else [],
        evaluation_capped=capped,
        experiment=run.identity.experiment.id if run.identity else None,
        lineage=run.identity.lineage if run.identity else None,
        test=finals["test"],
        test_capped=run.final_scores.test.policy.capped if run.final_scores.test else 0,
    )


def _time_to_target(run: LoadedRun, options: ReportOptions) -> tuple[int | None, float | None]:
    """Return the steps and the seconds that a run took to reach the target, if it did."""
    if options.target is None:
        return None, None
    steps, scores = score_curve(run, options.score, options.window)
    if options.score.startswith("eval") or run.has_running_means:
        if (index := first_reaching(scores, options.target, window=1)) is None:
            return None, None
        clock = Quantities(x="walltime")
        seconds = float(clock.x_of_steps(run, steps[index])) if clock.has_x(run) else None
        return int(steps[index]), seconds
    # After a change of settings the window starts empty, so it has to fill again.
    for start, end in (0, run.inherited_episodes), (run.inherited_episodes, len(scores)):
        if (index := first_reaching(scores[start:end], options.target, options.window)) is not None:
            return int(steps[start + index]), float(run.episodes.walltime[start + index])
    return None, None


def first_reaching(scores: np.ndarray, target: float, window: int) -> int | None:
    """Return the first index at which a trailing mean over a full window reaches the target."""
    start = max(0, min(window, len(scores)) - 1)
    # A mean of equal returns can come out a rounding error below them.
    hits = np.flatnonzero(scores[start:] >= target - 1e-12 * abs(target))
    return start + int(hits[0]) if len(hits) else None


def _flags(run: LoadedRun, timesteps: int, window: int, capped: int) -> dict[str, str]:
    """Return what a reader should know before trusting a run's score."""
    flags, record = {}, run.record
    if record and run.state is not RunState.FINISHED:
        progress = f"{short_number(timesteps)} of {short_number(record.total_timesteps)} steps"
        flags["unfinished"] = f"unfinished: {run.state} at {progress}"
    own_episodes = len(run.episodes) - run.inherited_episodes
    if run.has_running_means:
        flags["running_mean"] = (
            "the training score is the last running mean that SB3 logged (by default, of 100 "
            "episodes), so window= does not apply"
        )
    elif not run.episodes:
        kind = "training score" if len(run.evaluations.steps) else "score"
        flags["no_episodes"] = f"no {kind}: {why_no_episodes(run)}"
    elif own_episodes < window and run.scored_after:
        since = f"since its settings or code changed, at step {run.scored_after:,}"
        flags["few_episodes"] = (
            f"scored on the {counted(own_episodes, 'episode')} {since}"
            if own_episodes
            else f"no training score: no episode has ended {since}"
        )
    elif own_episodes < window:
        flags["few_episodes"] = f"fewer than {window} episodes, so all of training is in the score"
    if collapse := find_collapse(run.episodes.reward, window):
        peak, final = map(format_score, collapse)
        flags["collapsed"] = f"collapsed from a peak of {peak} to {final}"
    if capped:
        flags["capped"] = f"its evaluation is incomplete, with {counted(capped, 'episode')} {CUT}"
    if run.problems:
        flags["damaged"] = "part of its logs is lost or could not be read"
    if record and (text := _inexact_resume_flag(record.incidents)):
        flags["inexact_resume"] = text
    if run.assumption and run.assumption.is_guess:
        flags["assumed_units"] = printable(run.assumption.message.rstrip("."))
    return flags


def _inexact_resume_flag(incidents: list[Incident]) -> str | None:
    inexact = [incident for incident in incidents if incident.kind is IncidentKind.INEXACT_RESUME]
    if not inexact:
        return None
    # The message's own opening words, if it has them, would be said twice.
    reason = inexact[0].message.split("not exact: ", 1)[-1].rstrip(".")
    more = f" (and {len(inexact) - 1} more in its run.json)" if len(inexact) > 1 else ""
    return printable(f"the resume at step {inexact[0].step:,} was not exact: {reason}{more}")


def _summarise_group(group: Group, keys: list[str], options: ReportOptions) -> GroupSummary:
    runs = [_summarise_run(run, options) for run in group.runs]
    scores = _independent_values(runs, "score")
    speeds = [run.steps_per_second for run in runs if run.steps_per_second]

    def mean(name: str) -> float | None:
        values = _independent_values(runs, name)
        return statistics.mean(values) if values else None

    def std(name: str) -> float | None:
        values = _independent_values(runs, name)
        return statistics.stdev(values) if len(values) > 1 else None

    return GroupSummary(
        label=group.label,
        settings=_group_settings(group, keys),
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
        test=mean("test"),
        test_std=std("test"),
        test_capped=sum(run.test_capped for run in runs),
    )


def _independent_samples(runs: list[RunSummary]) -> list[list[RunSummary]]:
    return [[runs[index] for index in sample] for sample in lineages(run.lineage for run in runs)]


def _independent_values(runs: list[RunSummary], name: str) -> list[float]:
    """Return the runs' values of one field, averaging those of runs that share a history."""
    samples = (
        [getattr(run, name) for run in sample if getattr(run, name) is not None]
        for sample in _independent_samples(runs)
    )
    return [statistics.fmean(values) for values in samples if values]


def _group_settings(group: Group, keys: list[str]) -> dict[str, Any]:
    """Return the group's value of each key, or "a | b" where its runs differ."""
    settings = {}
    for key in keys:
        values = {setting_text(run, key): run.settings.get(key) for run in group.runs}
        if any(key in run.settings for run in group.runs):
            settings[key] = next(iter(values.values())) if len(values) == 1 else " | ".join(values)
    return settings


def _summarise_target(runs: list[RunSummary]) -> TargetSummary:
    samples = _independent_samples(runs)
    steps = [censored_median([run.steps_to_target for run in sample]) for sample in samples]
    seconds = [censored_median([run.seconds_to_target for run in sample]) for sample in samples]
    all_are_timed = seconds.count(None) == steps.count(None)
    return TargetSummary(
        reached=len(steps) - steps.count(None),
        never_reached=steps.count(None),
        median_steps=censored_median(steps),
        median_seconds=censored_median(seconds) if all_are_timed else None,
    )


def _environment_report(groups: list[Group], options: ReportOptions) -> EnvironmentReport:
    environment, runs = groups[0].environment, [run for group in groups for run in group.runs]
    keys = differing_settings(runs)
    summaries = [_summarise_group(group, keys, options) for group in groups]
    baselines = find_baselines(groups)
    split: Split = "test" if options.score == "test" else "eval"
    # A baseline has no score in training, and no success rate.
    rivals = baselines if options.score == split else []
    marks = mark_scores(groups, {own.label: own.scores for own in summaries}, rivals, split)
    summaries = [dataclasses.replace(own, mark=marks.get(own.label)) for own in summaries]
    ranked = sorted(summaries, key=lambda group: -group.iqm.value if group.iqm else np.inf)
    scored = [group for group in ranked if group.iqm]
    pairs = list(itertools.combinations(scored, 2))
    if len(scored) > _MAX_GROUPS_FOR_ALL_PAIRS:
        pairs = [(scored[0], other) for other in scored[1:]]

    notes = []
    if environment is None and len(runs) > 1:
        notes.append("These logs name no environment; they are taken to share one.")
    notes += _disagreement_notes(scored, options.score) + _study_notes(scored)
    for group, summary in zip(groups, summaries, strict=True):
        notes += _pooling_notes(group, "by=" if options.by else "labels=") + _flag_notes(summary)
    tests = [run.final_scores.test for run in runs if run.final_scores.test]
    if any(test.kwargs != tests[0].kwargs for test in tests):
        notes.append("The runs differ in test.kwargs, so their test scores may not be comparable.")
    rows = [
        dataclasses.replace(summarise_baseline(baseline, split), mark=marks.get(baseline.label))
        for baseline in baselines
    ]
    return EnvironmentReport(environment, ranked, [_compare(*pair) for pair in pairs], notes, rows)


def _compare(first: GroupSummary, second: GroupSummary) -> Comparison:
    chance = probability_of_improvement(first.scores, second.scores)
    p = p_value(first.scores, second.scores)
    if not can_tell_apart(len(first.scores), len(second.scores)):
        # The interval goes, because the bootstrap would call two wins out of two certain.
        chance, verdict = dataclasses.replace(chance, low=None, high=None), "too few seeds to tell"
    elif p < SIGNIFICANCE:
        verdict = f"{(first if chance.value > 0.5 else second).label} is better"
    else:
        verdict = "no clear difference"
    return Comparison(first.label, second.label, chance, p, verdict)


def _disagreement_notes(ranked: list[GroupSummary], score: Score) -> list[str]:
    """Return a note if training and evaluation put different groups first."""
    if score not in ("train", "eval") or len(ranked) < 2:
        return []
    if score == "train":
        other_score, name, title = "eval", "evaluation", "Evaluation"
    else:
        other_score, name, title = "train", "final_score", "Training"
    samples = [_independent_values(group.runs, name) for group in ranked]
    if not all(samples):
        return []
    best = ranked[np.argmax([interquartile_mean(values).value for values in samples])]
    if best is ranked[0]:
        return []
    return [
        f"{title} puts {best.label} first, not {ranked[0].label}. score={other_score} ranks by it."
    ]


def _study_notes(groups: list[GroupSummary]) -> list[str]:
    """Return notes if the groups have too few seeds, or runs of unequal lengths."""
    notes = []
    if few := [group.label for group in groups if group.too_few_seeds]:
        which = "" if len(few) == len(groups) else f" for {'; '.join(few)}"
        notes.append(
            f"Too few seeds{which}: intervals over fewer than {ENOUGH_SEEDS} runs are too narrow "
            "to trust. Run more seeds."
        )
    lengths = [
        run.timesteps
        for group in groups
        for run in group.runs
        if (run.episodes or run.score is not None) and run.state in (None, RunState.FINISHED)
    ]
    if lengths and min(lengths) < 0.8 * max(lengths):
        span = f"{short_number(min(lengths))} to {short_number(max(lengths))}"
        notes.append(f"The runs differ in length ({span} steps), and so do their chances to learn.")
    return notes


def _pooling_notes(group: Group, key: str) -> list[str]:
    """Return notes if a group's runs are not independent repeats of one experiment."""
    notes = []
    if (count := len({run.identity.experiment for run in group.runs if run.identity})) > 1:
        notes.append(f"{group.label}: {key} pools {count} different experiments here.")
    for runs in (sample for sample in by_lineage(group.runs) if len(sample) > 1):
        if any(run.record and run.record.parent and run.record.parent.step for run in runs):
            cause = "forks of one run"
        elif any(run.settings.get("init") for run in runs):
            cause = "the weights of init="
        else:
            cause = "the same seed, or copies of one run"
        notes.append(
            f"{group.label}, runs {', '.join(run.name for run in runs)}: they share a history "
            f"({cause}), so they are not independent, and count as one."
        )
    return notes


def _flag_notes(group: GroupSummary) -> list[str]:
    """Return a note for each flag or diagnosis in a group, naming the runs that have it."""
    run_names = defaultdict(list)
    for run in group.runs:
        # A diagnosis replaces the flag of the same kind, since it also has a remedy.
        diagnoses = {diagnosis.kind: str(diagnosis).rstrip(".") for diagnosis in run.diagnoses}
        for text in (run.flags | diagnoses).values():
            run_names[text].append(run.name)
    notes = []
    for text, names in run_names.items():
        runs = f", {'runs' if len(names) > 1 else 'run'} {', '.join(names)}"
        notes.append(f"{group.label}{'' if names == [group.label] else runs}: {text}.")
    return notes
