"""Configurations compared across environments, on normalised scores, as in Agarwal et al. 2021."""

import functools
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
_THRESHOLDS, _STAGES = 81, 25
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
    curves = {
        run: score_curve(run, options.score, options.window) for g in groups for run in g.runs
    }
    scored = [run for run, (steps, _) in curves.items() if len(steps) and run.environment]
    references = choose_references(scored, options)
    cells: dict[str, dict[str, list[Run]]] = {}
    for group in groups:
        runs = [run for run in group.runs if run in scored]
        if runs and group.environment in references:
            cells.setdefault(group.label, {})[str(group.environment)] = runs
    # The configurations that cover most environments decide which environments count.
    names = max((list(cell) for cell in cells.values()), key=len) if cells else []
    if len(names) < 2:
        return None
    complete = {
        label: [cell[name] for name in names]
        for label, cell in cells.items()
        if cell.keys() >= {*names}
    }
    scales = [references[name] for name in names]
    ends = [
        max(_end(run) for each in complete.values() for run in each[at]) for at in range(len(names))
    ]
    budget = min(ends) if min(ends) >= _SAME_BUDGET * max(ends) else None

    def scores(strata: list[list[Run]], stage: float | None) -> list[np.ndarray]:
        """Normalised, at the end or at a fraction of the budget."""
        return [
            (
                np.array(
                    [_at(run, *curves[run], stage and stage * (budget or end)) for run in runs]
                )
                - scale.low
            )
            / (scale.high - scale.low)
            for runs, scale, end in zip(strata, scales, ends, strict=True)
        ]

    finals = {label: scores(strata, None) for label, strata in complete.items()}
    every = np.concatenate([each for strata in finals.values() for each in strata])
    # A few Atari games end at many times the human score, and would squeeze the rest.
    top = min(every.max(), max(2.0, 2 * np.quantile(every, 0.9)))
    thresholds = np.linspace(min(0.0, every.min()), max(1.0, top), _THRESHOLDS)
    stages = np.arange(1, _STAGES + 1) / _STAGES
    found = [
        AggregateGroup(
            label=label,
            runs=sum(map(len, strata)),
            **{name: stratified_bootstrap(metric, strata) for name, (_, metric) in METRICS.items()},
            scores={name: each.tolist() for name, each in zip(names, strata, strict=True)},
            profile=[(float(tau), _fraction_above(strata, tau)) for tau in thresholds],
            efficiency=[
                (float(stage * (budget or 1)), _iqm(so_far))
                for stage in stages
                if np.isfinite(np.concatenate(so_far := scores(complete[label], stage))).all()
            ],
        )
        for label, strata in finals.items()
    ]
    found.sort(key=lambda group: -group.iqm.value)
    left_out = (
        [*(g.label for g in groups if g.label not in complete)],
        [str(g.environment) for g in groups if g.environment not in names],
    )
    return Aggregate(scales, found, budget, _notes(finals, *left_out))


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


_iqm = functools.partial(stratified_bootstrap, statistics.iqm_over, resamples=_CURVE_RESAMPLES)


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
