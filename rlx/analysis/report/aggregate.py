"""Configurations compared across environments, on normalised scores, as in Agarwal et al. 2021."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from rlx.analysis.data.grouping import Group
from rlx.analysis.data.loading import Run, independent
from rlx.analysis.options import ReportOptions
from rlx.analysis.report import statistics
from rlx.analysis.report.references import RUNS_RULE, Reference, choose_references
from rlx.analysis.report.run_summary import score_curve
from rlx.analysis.report.statistics import ENOUGH_SEEDS, Estimate, Strata, stratified_bootstrap
from rlx.analysis.text import printable

METRICS = {
    "iqm": ("IQM", statistics.iqm_over),
    "median": ("Median", statistics.median_over),
    "mean": ("Mean", statistics.mean_over),
    "optimality_gap": ("Optimality gap", statistics.optimality_gap),
}
_THRESHOLDS, _STAGES = 81, np.arange(1, 26) / 25
_CURVE_RESAMPLES = 2_000
_SAME_BUDGET = 0.95
_FIRST_EPISODES, _GAIN_STANDARD_ERRORS = 10, 4
_NO_SCALE = (
    "{} is left out of the comparison across environments: no run improves there beyond noise, so "
    "the runs give no scale. reference=FILE can give one."
)

Curve = list[tuple[float, Estimate]]


@dataclass(frozen=True)
class AggregateGroup:
    """One configuration over all environments."""

    label: str
    runs: int
    iqm: Estimate
    median: Estimate
    mean: Estimate
    optimality_gap: Estimate
    scores: dict[str, list[float]]  # normalised, by environment
    profile: Curve  # at each threshold, the fraction of runs above it
    efficiency: Curve  # the IQM at each stage of training
    independent_runs: int
    evaluation_capped: int  # the episodes that eval.max_steps cut, if evaluations are ranked


@dataclass(frozen=True)
class Aggregate:
    """The comparison across environments."""

    references: list[Reference]
    groups: list[AggregateGroup]  # best first
    budget: int | None  # the steps that all environments share; else stages are fractions of each
    notes: list[str]


def aggregate(
    groups: Sequence[Group], options: ReportOptions
) -> tuple[Aggregate | None, dict[str | None, list[str]]]:
    """The comparison, if some configuration has scores in several environments.

    If none of those has a scale, there is no comparison, and a note for each says why.
    """
    runs = [run for group in groups for run in group.runs if run.environment]
    curves = {run: score_curve(run, options.score, options.window) for run in runs}
    curves = {run: curve for run, curve in curves.items() if len(curve[0])}
    references = choose_references(list(curves), options)
    if len(_shared_environments(_scored_runs(groups, curves))) < 2:
        return None, {}
    # A scale from runs that only wander would stretch their noise to the whole of 0 to 1.
    flat = [
        name
        for name in dict.fromkeys(run.environment for run in curves)
        if name not in references or references[name].rule == RUNS_RULE
        if not any(improves(each.runs, options) for each in groups if each.environment == name)
    ]
    left_out = {name: [printable(_NO_SCALE.format(name))] for name in flat}
    scaled = [each for each in groups if each.environment in references.keys() - flat]
    table = _scored_runs(scaled, curves)
    names = _shared_environments(table)
    if len(names) < (1 if flat else 2):
        return None, left_out
    table = {label: row for label, row in table.items() if row.keys() >= {*names}}
    ends = {name: max(_end(run) for row in table.values() for run in row[name]) for name in names}
    budget = min(ends.values()) if min(ends.values()) >= _SAME_BUDGET * max(ends.values()) else None

    def normalised(label: str, stage: float | None = None) -> list[np.ndarray]:
        """A configuration's scores in each environment: at the end, or at a part of the budget."""
        strata = []
        for name in names:
            step, scale = stage and stage * (budget or ends[name]), references[name]
            samples = independent(table[label][name])
            scores = np.array([np.mean([_at(r, *curves[r], step) for r in s]) for s in samples])
            strata.append((scores - scale.low) / (scale.high - scale.low))
        return strata

    finals = {label: normalised(label) for label in table}
    thresholds = _thresholds(np.concatenate([each for row in finals.values() for each in row]))
    found = []
    for label, strata in finals.items():
        stages = {float(stage * (budget or 1)): normalised(label, stage) for stage in _STAGES}
        its = [run for name in names for run in table[label][name]]
        capped = sum(run.evaluations.capped[-1] for run in its) if "eval" in options.score else 0
        found.append(
            AggregateGroup(
                label=label,
                runs=len(its),
                independent_runs=sum(map(len, strata)),
                evaluation_capped=int(capped),
                **{
                    key: stratified_bootstrap(metric, strata)
                    for key, (_, metric) in METRICS.items()
                },
                scores={name: each.tolist() for name, each in zip(names, strata, strict=True)},
                profile=[(tau, _fraction_above(strata, tau)) for tau in thresholds],
                efficiency=_efficiency(stages),
            )
        )
    found.sort(key=lambda group: -group.iqm.value)
    notes = _notes(
        finals,
        [group.label for group in groups if group.label not in table],
        [each.environment or "unknown" for each in groups if each.environment not in names + flat],
    )
    notes = [*(note for own in left_out.values() for note in own), *notes]
    return Aggregate([references[name] for name in names], found, budget, notes), {}


def _scored_runs(
    groups: Sequence[Group], scored: Container[Run]
) -> dict[str, dict[str, list[Run]]]:
    """The runs that have a score, by configuration and then by environment."""
    table: dict[str, dict[str, list[Run]]] = {}
    for group in groups:
        if (runs := [run for run in group.runs if run in scored]) and group.environment:
            table.setdefault(group.label, {})[group.environment] = runs
    return table


def _shared_environments(table: dict[str, dict[str, list[Run]]]) -> list[str]:
    """The configuration that covers most environments decides which of them count."""
    return max((list(row) for row in table.values()), key=len, default=[])


def improves(runs: Sequence[Run], options: ReportOptions) -> bool:
    """Whether some run of a configuration, or all together, ends above its start beyond noise."""
    for run in runs if "eval" in options.score else []:
        evaluations = run.evaluations
        if len(evaluations.steps) and evaluations.low[-1] > evaluations.high[0]:
            return True
    returns = [each[0].episodes.reward for each in independent(runs)]
    if not (returns := [each for each in returns if len(each) > 1]):
        return not any(np.isfinite(run.evaluations.low[1:]).any() for run in runs)  # it cannot tell
    # A quick learner shows in its first few episodes, and a slow one only over many.
    for first in _FIRST_EPISODES, options.window:
        gains, variances = np.array([_gain(each, first, options.window) for each in returns]).T
        gains, variances = np.append(gains, gains.sum()), np.append(variances, variances.sum())
        if (gains > _GAIN_STANDARD_ERRORS * np.sqrt(variances)).any():
            return True
    return False


def _gain(returns: np.ndarray, first: int, last: int) -> tuple[float, float]:
    """By how much the last episodes beat the first, and the variance that noise gives that."""
    half = len(returns) // 2
    early, late = returns[: min(first, half)], returns[-min(last, half) :]
    with np.errstate(over="ignore", invalid="ignore"):
        # Differences of neighbours measure the noise without counting the trend.
        jumps = np.concatenate([np.diff(early), np.diff(late)])
        noise = np.mean(jumps**2) / 2 if len(jumps) else 0.0
        # Means of equal returns can differ by a rounding error.
        gain = late.mean() - early.mean() - 1e-9 * abs(early.mean())
        return float(gain), float(noise * (1 / len(early) + 1 / len(late)))


def _thresholds(scores: np.ndarray) -> list[float]:
    # A few Atari games end at many times the human score, and would squeeze the rest.
    top = min(scores.max(), max(2.0, 2 * np.quantile(scores, 0.9)))
    return np.linspace(min(0.0, scores.min()), max(1.0, top), _THRESHOLDS).tolist()


def _end(run: Run) -> int:
    record = run.folder.record
    return max(record.timesteps if record else 0, int(run.episodes.timesteps.max(initial=0)))


def _at(run: Run, steps: np.ndarray, scores: np.ndarray, step: float | None) -> float:
    """A run's score at a step, or at its end. NaN well before its first score, or past its end."""
    if step is None:
        return float(scores[-1])
    # An update can carry a run, and so its evaluations, a little past the step that was due.
    is_known = _SAME_BUDGET * steps[0] <= step <= _end(run) / _SAME_BUDGET
    return float(np.interp(step, steps, scores)) if is_known else np.nan


def _fraction_above(strata: Strata, threshold: float) -> Estimate:
    above = [each > threshold for each in strata]
    return stratified_bootstrap(statistics.mean_over, above, _CURVE_RESAMPLES)


def _efficiency(stages: dict[float, list[np.ndarray]]) -> Curve:
    return [
        (stage, stratified_bootstrap(statistics.iqm_over, strata, _CURVE_RESAMPLES))
        for stage, strata in stages.items()
        if np.isfinite(np.concatenate(strata)).all()
    ]


def _notes(finals: dict[str, list[np.ndarray]], labels: list[str], names: list[str]) -> list[str]:
    notes = []
    if labels:
        notes.append(
            f"Left out, since they lack an environment: {'; '.join(dict.fromkeys(labels))}."
        )
    if names:
        notes.append(
            "Left out, since they lack these configurations, or have no two scores to scale by "
            f"(see reference=): {', '.join(dict.fromkeys(names))}."
        )
    fewest = min(len(each) for strata in finals.values() for each in strata)
    if fewest < ENOUGH_SEEDS:
        notes.append(
            "An interval needs two runs in every environment."
            if fewest < 2
            else f"With fewer than {ENOUGH_SEEDS} runs in an environment, intervals are too narrow."
        )
    return notes
