"""Comparing configurations across environments on normalised scores (Agarwal et al., 2021).

The fields of the dataclasses here are keys of `rlx report format=json`.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rlx.analysis.grouping import Group
from rlx.analysis.loading import LoadedRun, by_lineage
from rlx.analysis.options import ReportOptions
from rlx.analysis.quantities import score_curve
from rlx.analysis.report import statistics
from rlx.analysis.report.references import FIRST_EPISODES, RUNS_RULE, Reference, choose_references
from rlx.analysis.report.statistics import ENOUGH_SEEDS, Estimate, Strata, stratified_bootstrap
from rlx.analysis.text import printable

# The title of each metric, by its field in AggregateGroup.
METRICS = {"iqm": "IQM", "median": "Median", "mean": "Mean", "optimality_gap": "Optimality gap"}

_PROFILE_POINTS = 81
_STAGES = np.arange(1, 26) / 25  # the fractions of the budget at which efficiency is measured
_CURVE_RESAMPLES = 2_000
_SAME_BUDGET = 0.95  # two step counts are taken as equal if their ratio is above this
_GAIN_STANDARD_ERRORS = 4

Curve = list[tuple[float, Estimate]]
RunsByEnvironment = dict[str, list[LoadedRun]]


@dataclass(frozen=True)
class AggregateGroup:
    """The normalised scores of one configuration over all environments."""

    label: str
    runs: int
    iqm: Estimate
    median: Estimate
    mean: Estimate
    optimality_gap: Estimate
    scores: dict[str, list[float]]  # by environment
    profile: Curve  # at each threshold, the fraction of runs that score above it
    efficiency: Curve  # the IQM at each stage of training
    independent_runs: int
    evaluation_capped: int  # the episodes that eval.max_steps cut, if evaluations are ranked


@dataclass(frozen=True)
class Aggregate:
    """The comparison across environments."""

    references: list[Reference]
    groups: list[AggregateGroup]  # in the order of labels=, or else best first
    budget: int | None  # the steps of every environment, or None if their budgets differ
    notes: list[str]


@dataclass(frozen=True)
class _Normaliser:
    """Turns runs into normalised scores: an array of independent runs for each environment."""

    references: list[Reference]
    curves: Mapping[LoadedRun, tuple[np.ndarray, np.ndarray]]  # each run's steps and raw scores
    budgets: Mapping[str, int]  # by environment

    def scores(self, runs: RunsByEnvironment, stage: float | None = None) -> Strata:
        """Return the scores at a fraction of the budget, or by default at the end of each run."""
        strata = []
        for scale in self.references:
            step = None if stage is None else stage * self.budgets[scale.environment]
            samples = by_lineage(runs[scale.environment])
            raw = [np.mean([self._raw_score(run, step) for run in sample]) for sample in samples]
            strata.append((np.array(raw) - scale.low) / (scale.high - scale.low))
        return strata

    def _raw_score(self, run: LoadedRun, step: float | None) -> float:
        """Return NaN for a step well before the run's first score, or well past its end."""
        steps, scores = self.curves[run]
        if step is None:
            return float(scores[-1])
        # An update can carry a run, and so its evaluations, a little past the step that was due.
        is_known = _SAME_BUDGET * steps[0] <= step <= run.last_step / _SAME_BUDGET
        return float(np.interp(step, steps, scores)) if is_known else np.nan


def aggregate(
    groups: Sequence[Group], options: ReportOptions
) -> tuple[Aggregate | None, dict[str | None, list[str]]]:
    """Compare the configurations, if one of them has scores in several environments.

    If too few environments have a scale, return no comparison, and notes by environment on why.
    """
    runs = [run for group in groups for run in group.runs if run.environment]
    curves = {run: score_curve(run, options.score, options.window) for run in runs}
    curves = {run: curve for run, curve in curves.items() if len(curve[0])}
    references = choose_references(list(curves), options)
    if len(_widest_coverage(_runs_by_label(groups, curves))) < 2:
        return None, {}

    # A scale from runs that do not improve would stretch their noise over the whole of 0 to 1.
    unscaled = [
        name
        for name in dict.fromkeys(run.environment for run in curves)
        if name not in references or references[name].rule == RUNS_RULE
        if not any(_improves(group.runs, options) for group in groups if group.environment == name)
    ]
    scaled = [group for group in groups if group.environment in references.keys() - unscaled]
    by_label = _runs_by_label(scaled, curves)
    environments = _widest_coverage(by_label)
    if len(environments) < (1 if unscaled else 2):
        return None, {name: [_no_scale_note(name)] for name in unscaled}
    by_label = {label: own for label, own in by_label.items() if own.keys() >= {*environments}}

    budgets = {
        name: max(run.last_step for own in by_label.values() for run in own[name])
        for name in environments
    }
    shortest = min(budgets.values())
    budget = shortest if shortest >= _SAME_BUDGET * max(budgets.values()) else None
    normaliser = _Normaliser(
        [references[name] for name in environments],
        curves,
        {name: budget or steps for name, steps in budgets.items()},
    )
    summaries = _summarise(by_label, normaliser, budget, options)
    notes = [
        *map(_no_scale_note, unscaled),
        *_left_out_notes(groups, by_label, [*environments, *unscaled]),
        *_sample_size_notes(summaries),
    ]
    return Aggregate(normaliser.references, summaries, budget, notes), {}


def _runs_by_label(
    groups: Sequence[Group], scored: Container[LoadedRun]
) -> dict[str, RunsByEnvironment]:
    """Return the runs that have a score, by configuration and then by environment."""
    by_label: dict[str, RunsByEnvironment] = {}
    for group in groups:
        if (runs := [run for run in group.runs if run in scored]) and group.environment:
            by_label.setdefault(group.label, {})[group.environment] = runs
    return by_label


def _widest_coverage(by_label: dict[str, RunsByEnvironment]) -> list[str]:
    """Return the environments of the configuration that has the most. Only these are compared."""
    return max(map(list, by_label.values()), key=len, default=[])


def _summarise(
    by_label: dict[str, RunsByEnvironment],
    normaliser: _Normaliser,
    budget: int | None,
    options: ReportOptions,
) -> list[AggregateGroup]:
    """Compute each configuration's metrics and curves, and rank the configurations by IQM."""
    environments = [reference.environment for reference in normaliser.references]
    finals = {label: normaliser.scores(runs) for label, runs in by_label.items()}
    thresholds = _thresholds(np.concatenate([np.concatenate(own) for own in finals.values()]))
    summaries = []
    for label, strata in finals.items():
        runs = [run for name in environments for run in by_label[label][name]]
        summaries.append(
            AggregateGroup(
                label=label,
                runs=len(runs),
                iqm=stratified_bootstrap(statistics.iqm_over, strata),
                median=stratified_bootstrap(statistics.median_over, strata),
                mean=stratified_bootstrap(statistics.mean_over, strata),
                optimality_gap=stratified_bootstrap(statistics.optimality_gap, strata),
                scores={name: s.tolist() for name, s in zip(environments, strata, strict=True)},
                profile=[(tau, _fraction_above(strata, tau)) for tau in thresholds],
                efficiency=[]
                if options.score == "test"
                else _efficiency(by_label[label], normaliser, budget),
                independent_runs=sum(map(len, strata)),
                evaluation_capped=sum(_capped_episodes(run, options) for run in runs),
            )
        )
    return sorted(summaries, key=lambda group: -group.iqm.value)


def _capped_episodes(run: LoadedRun, options: ReportOptions) -> int:
    if options.score == "test" and run.final_scores.test:
        return run.final_scores.test.policy.capped
    return int(run.evaluations.capped[-1]) if "eval" in options.score else 0


def _thresholds(scores: np.ndarray) -> list[float]:
    """Return the x values of the performance profile."""
    # A few Atari games end at many times the human score, and would squeeze the rest.
    top = min(scores.max(), max(2.0, 2 * np.quantile(scores, 0.9)))
    return np.linspace(min(0.0, scores.min()), max(1.0, top), _PROFILE_POINTS).tolist()


def _fraction_above(strata: Strata, threshold: float) -> Estimate:
    is_above = [scores > threshold for scores in strata]
    return stratified_bootstrap(statistics.mean_over, is_above, _CURVE_RESAMPLES)


def _efficiency(runs: RunsByEnvironment, normaliser: _Normaliser, budget: int | None) -> Curve:
    """Return the IQM at each stage where all runs have a score: by step, or else by fraction."""
    curve = []
    for stage in _STAGES:
        strata = normaliser.scores(runs, stage)
        if np.isfinite(np.concatenate(strata)).all():
            iqm = stratified_bootstrap(statistics.iqm_over, strata, _CURVE_RESAMPLES)
            curve.append((float(stage * (budget or 1)), iqm))
    return curve


def _improves(runs: Sequence[LoadedRun], options: ReportOptions) -> bool:
    """Return True if one of the runs, or all together, end above their start beyond noise."""
    if "eval" in options.score:
        for evaluations in (run.evaluations for run in runs):
            if len(evaluations.steps) and evaluations.low[-1] > evaluations.high[0]:
                return True
    returns = [run.episodes.reward for run, *_ in by_lineage(runs) if len(run.episodes) > 1]
    if not returns:
        # Without episodes or intervals to judge by, the runs get the benefit of the doubt.
        return not any(np.isfinite(run.evaluations.low[1:]).any() for run in runs)
    # A quick learner shows in its first few episodes, and a slow one only over many.
    for first in FIRST_EPISODES, options.window:
        gains, variances = np.array([_gain(own, first, options.window) for own in returns]).T
        gains, variances = np.append(gains, gains.sum()), np.append(variances, variances.sum())
        if (gains > _GAIN_STANDARD_ERRORS * np.sqrt(variances)).any():
            return True
    return False


def _gain(returns: np.ndarray, first: int, last: int) -> tuple[float, float]:
    """Return by how much the `last` episodes beat the `first`, and that difference's variance."""
    half = len(returns) // 2
    early, late = returns[: min(first, half)], returns[-min(last, half) :]
    with np.errstate(over="ignore", invalid="ignore"):
        # Differences of neighbours measure the noise without counting the trend.
        jumps = np.concatenate([np.diff(early), np.diff(late)])
        noise = np.mean(jumps**2) / 2 if len(jumps) else 0.0
        # Means of equal returns can differ by a rounding error.
        gain = late.mean() - early.mean() - 1e-9 * abs(early.mean())
        return float(gain), float(noise * (1 / len(early) + 1 / len(late)))


def _no_scale_note(environment: str | None) -> str:
    return printable(
        f"{environment} is left out of the comparison across environments: no run improves there "
        "beyond noise, so the runs give no scale. reference=FILE can give one."
    )


def _left_out_notes(
    groups: Sequence[Group], labels: Container[str], environments: Container[str | None]
) -> list[str]:
    """Return notes that name the groups' other labels, and their other environments."""
    notes = []
    if others := dict.fromkeys(group.label for group in groups if group.label not in labels):
        notes.append(f"Left out, since they lack an environment: {'; '.join(others)}.")
    names = [group.environment for group in groups if group.environment not in environments]
    if others := dict.fromkeys(name or "unknown" for name in names):
        notes.append(
            "Left out, since they lack these configurations, or have no two scores to scale by "
            f"(see reference=): {', '.join(others)}."
        )
    return notes


def _sample_size_notes(groups: Sequence[AggregateGroup]) -> list[str]:
    fewest = min(len(scores) for group in groups for scores in group.scores.values())
    if fewest < 2:
        return ["An interval needs two runs in every environment."]
    if fewest < ENOUGH_SEEDS:
        return [f"With fewer than {ENOUGH_SEEDS} runs in an environment, intervals are too narrow."]
    return []
