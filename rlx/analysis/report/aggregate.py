"""Configurations compared across environments, on normalised scores, as in Agarwal et al. 2021."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlx.analysis.data.grouping import Group
from rlx.analysis.data.loading import Run
from rlx.analysis.options import ReportOptions
from rlx.analysis.report import statistics
from rlx.analysis.report.references import Reference, choose_references
from rlx.analysis.report.run_summary import score_curve
from rlx.analysis.report.statistics import ENOUGH_SEEDS, Estimate, Strata, stratified_bootstrap

METRICS = {
    "iqm": ("IQM", statistics.iqm_over),
    "median": ("Median", statistics.median_over),
    "mean": ("Mean", statistics.mean_over),
    "optimality_gap": ("Optimality gap", statistics.optimality_gap),
}
_THRESHOLDS, _STAGES = 81, np.arange(1, 26) / 25
_CURVE_RESAMPLES = 2_000
_SAME_BUDGET = 0.95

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


@dataclass(frozen=True)
class Aggregate:
    """The comparison across environments."""

    references: list[Reference]
    groups: list[AggregateGroup]  # best first
    budget: int | None  # the steps that all environments share; else stages are fractions of each
    notes: list[str]


def aggregate(groups: Sequence[Group], options: ReportOptions) -> Aggregate | None:
    """None unless some configuration has scores in several environments."""
    runs = [run for group in groups for run in group.runs if run.environment]
    curves = {run: score_curve(run, options.score, options.window) for run in runs}
    curves = {run: curve for run, curve in curves.items() if len(curve[0])}
    references = choose_references(list(curves), options)
    table: dict[str, dict[str, list[Run]]] = {}
    for group in groups:
        scored = [run for run in group.runs if run in curves]
        if scored and group.environment in references:
            table.setdefault(group.label, {})[group.environment] = scored
    # The configuration that covers most environments decides which of them count.
    names = max((list(row) for row in table.values()), key=len) if table else []
    if len(names) < 2:
        return None
    table = {label: row for label, row in table.items() if row.keys() >= {*names}}
    ends = {name: max(_end(run) for row in table.values() for run in row[name]) for name in names}
    budget = min(ends.values()) if min(ends.values()) >= _SAME_BUDGET * max(ends.values()) else None

    def normalised(label: str, stage: float | None = None) -> list[np.ndarray]:
        """A configuration's scores in each environment: at the end, or at a part of the budget."""
        strata = []
        for name in names:
            step, scale = stage and stage * (budget or ends[name]), references[name]
            scores = np.array([_at(run, *curves[run], step) for run in table[label][name]])
            strata.append((scores - scale.low) / (scale.high - scale.low))
        return strata

    finals = {label: normalised(label) for label in table}
    thresholds = _thresholds(np.concatenate([each for row in finals.values() for each in row]))
    found = []
    for label, strata in finals.items():
        stages = {float(stage * (budget or 1)): normalised(label, stage) for stage in _STAGES}
        found.append(
            AggregateGroup(
                label=label,
                runs=sum(map(len, strata)),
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
        [group.environment or "unknown" for group in groups if group.environment not in names],
    )
    return Aggregate([references[name] for name in names], found, budget, notes)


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
