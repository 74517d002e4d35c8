"""The figures that only reports have: those across environments, and a search's progress."""

import numpy as np
from matplotlib.figure import Figure

from rlx.analysis.curves import Points, Pooled
from rlx.analysis.options import AggregateFigure, PlotOptions
from rlx.analysis.plot.chart import COLOURS, Chart, Line, Panel
from rlx.analysis.plot.figure import draw, fit_text, new_figure, styled, wrapped
from rlx.analysis.report.aggregate import METRICS, Aggregate, AggregateGroup, Curve
from rlx.analysis.report.references import HUMAN_RULE
from rlx.analysis.report.search import SearchSummary
from rlx.analysis.text import CUT
from rlx.errors import InputError


def draw_aggregate(aggregate: Aggregate, kind: AggregateFigure, size: PlotOptions) -> Figure:
    """Draw the aggregate metrics, the performance profiles or the sample efficiency."""
    is_atari = all(reference.rule == HUMAN_RULE for reference in aggregate.references)
    unit = "Human-normalised score" if is_atari else "Normalised score"
    if kind == "metrics":
        return _draw_metrics(aggregate, unit, size)
    if kind == "profile":
        lines = [_line(group, group.profile) for group in aggregate.groups]
        panel = Panel("", lines, f"{unit}, τ", "Fraction of runs above τ", x_scale="linear")
    else:
        if not any(group.efficiency for group in aggregate.groups):
            raise InputError("The runs have no stage of training in common. Try score=train.")
        lines = [_line(group, group.efficiency) for group in aggregate.groups]
        x_label = "Timesteps" if aggregate.budget else "Fraction of each environment's budget"
        panel = Panel("", lines, x_label, f"{unit}, IQM")
    return draw(Chart("", "95% bootstrap interval", [panel]), size)


def _label(group: AggregateGroup) -> str:
    return f"{group.label} ({CUT})" if group.evaluation_capped else group.label


def _line(group: AggregateGroup, curve: Curve) -> Line:
    rows = [(x, estimate.value, estimate.low, estimate.high) for x, estimate in curve]
    x, y, low, high = np.array(rows, float).reshape(-1, 4).T
    points = Points(x, y)
    return Line(_label(group), points, pooled=Pooled(points, low, high, runs=np.ones(len(x))))


def _draw_metrics(aggregate: Aggregate, unit: str, size: PlotOptions) -> Figure:
    """Draw a panel for each metric, with each configuration's interval as a horizontal bar."""
    groups, width = aggregate.groups, size.width or 9.0
    rows, columns = (1, 4) if width >= 5 else (2, 2)
    height = size.height or rows * (0.6 + 0.26 * len(groups)) + 0.3
    with styled(width, width / columns):
        figure = new_figure(width, height)
        panels = figure.subplots(rows, columns, sharey=True, squeeze=False).flat
        for axes, (metric, title) in zip(panels, METRICS.items(), strict=True):
            axes.use_sticky_edges = False
            for y, group in enumerate(groups):
                estimate, colour = getattr(group, metric), COLOURS[y % len(COLOURS)]
                if estimate.low is not None:
                    length = estimate.high - estimate.low
                    axes.barh(y, length, height=0.6, left=estimate.low, color=colour, alpha=0.5)
                axes.vlines(estimate.value, y - 0.3, y + 0.3, color=colour)
            labels = [wrapped(_label(group), width / 4) for group in groups]
            axes.set_yticks(range(len(groups)), labels)
            axes.set(title=title, ylim=(len(groups) - 0.5, -0.5))
            axes.yaxis.grid(False)
        figure.supxlabel(unit)
        fit_text(figure)
    return figure


def draw_progress(search: SearchSummary, width: float) -> Figure:
    """Draw each trial's last score in the order of the trials, with the best score so far."""
    with styled(width, width):
        figure = new_figure(width, 3.6)
        axes = figure.subplots()
        for state, colour in ("paused", "0.7"), ("finished", COLOURS[0]):
            if trials := [trial for trial in search.trials if trial.state == state]:
                x, y = [trial.order for trial in trials], [trial.score or 0.0 for trial in trials]
                axes.scatter(x, y, s=16, color=colour, label=f"{state} trials")
        orders = [trial.order for trial in search.progress] + [len(search.trials)]
        best = [trial.score or 0.0 for trial in search.progress]
        axes.step(orders, best + best[-1:], where="post", color=COLOURS[1], label="best so far")
        unit = "Success rate" if search.is_success else "Evaluation"
        is_cut = any(trial.capped for trial in search.trials)
        axes.set(xlabel="Trials", ylabel=f"{unit} (some {CUT})" if is_cut else unit)
        axes.locator_params("x", integer=True)
        figure.legend(loc="outside lower center", ncols=3)
        fit_text(figure)
    return figure
