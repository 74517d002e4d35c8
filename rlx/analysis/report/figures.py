"""A report's own figures: those across environments, and the progress of a search."""

import dataclasses

import numpy as np
from matplotlib.figure import Figure

from rlx.analysis.options import PlotOptions
from rlx.analysis.plot.content import Chart, Line, Panel
from rlx.analysis.plot.curves import Points, Pooled
from rlx.analysis.plot.figure import render
from rlx.analysis.plot.layout import fit_text, new_figure, saved, styled, wrapped
from rlx.analysis.plot.legend import COLOURS
from rlx.analysis.report.aggregate import METRICS, Aggregate, AggregateGroup, Curve
from rlx.analysis.report.references import HUMAN_RULE
from rlx.analysis.report.search import SearchSummary
from rlx.analysis.text import CUT
from rlx.errors import InputError

_BAND = "95% bootstrap interval"


def render_aggregate(aggregate: Aggregate, kind: str, options: PlotOptions, suffix: str) -> bytes:
    """One of the three figures, as the contents of a file with this suffix."""
    is_atari = all(each.rule == HUMAN_RULE for each in aggregate.references)
    unit = "Human-normalised score" if is_atari else "Normalised score"
    if kind == "metrics":
        return saved(lambda: _draw_metrics(aggregate, unit, options), options.dpi, suffix)
    lines = [_line(_label(group), getattr(group, kind)) for group in aggregate.groups]
    panel = Panel("", lines, f"{unit}, τ", 1, "Fraction of runs above τ", "linear")
    if kind == "efficiency":
        if not any(line.curve for line in lines):
            raise InputError("The runs have no stage of training in common. Try score=train.")
        x_label = "Timesteps" if aggregate.budget else "Fraction of each environment's budget"
        panel = dataclasses.replace(panel, x_label=x_label, y_label=f"{unit}, IQM", x_scale="count")
    return render(Chart("", _BAND, [panel]), options, suffix)


def render_progress(search: SearchSummary, options: PlotOptions, suffix: str) -> bytes:
    """Each trial's last score in the order in which they were tried, under the best so far."""

    def draw() -> Figure:
        width = options.width or 8.0
        with styled(width, width):
            figure = new_figure((width, options.height or 3.6))
            axes = figure.subplots()
            for state, colour in ("paused", "0.7"), ("finished", COLOURS[0]):
                if own := [each for each in search.trials if each.state == state]:
                    points = [each.order for each in own], [each.score or 0.0 for each in own]
                    axes.scatter(*points, s=16, color=colour, label=f"{state} trials")
            orders = [*(each.order for each in search.progress), len(search.trials)]
            best = [each.score or 0.0 for each in (*search.progress, search.progress[-1])]
            axes.step(orders, best, where="post", color=COLOURS[1], label="best so far")
            unit = "Success rate" if search.is_success else "Evaluation"
            is_cut = any(each.capped for each in search.trials)
            axes.set(xlabel="Trials", ylabel=f"{unit} (some {CUT})" if is_cut else unit)
            axes.locator_params("x", integer=True)
            figure.legend(loc="outside lower center", ncols=3, frameon=False)
            fit_text(figure)
        return figure

    return saved(draw, options.dpi, suffix)


def _label(group: AggregateGroup) -> str:
    return f"{group.label} ({CUT})" if group.evaluation_capped else group.label


def _line(label: str, curve: Curve) -> Line:
    rows = [(x, each.value, each.low, each.high) for x, each in curve]
    x, y, low, high = np.array(rows, float).reshape(-1, 4).T
    return Line(label, Points(x, y), pooled=Pooled(Points(x, y), low, high, np.ones(len(x))))


def _draw_metrics(aggregate: Aggregate, unit: str, options: PlotOptions) -> Figure:
    groups, width = aggregate.groups, options.width or 9.0
    rows, columns = (1, 4) if width >= 5 else (2, 2)
    height = options.height or rows * (0.6 + 0.26 * len(groups)) + 0.3
    with styled(width, width / columns):
        figure = new_figure((width, height))
        panels = figure.subplots(rows, columns, sharey=True, squeeze=False).flat
        for axes, (name, (title, _)) in zip(panels, METRICS.items(), strict=True):
            axes.use_sticky_edges = False
            for at, group in enumerate(groups):
                estimate, colour = getattr(group, name), COLOURS[at % len(COLOURS)]
                if estimate.low is not None:
                    axes.barh(
                        at, estimate.high - estimate.low, 0.6, estimate.low, color=colour, alpha=0.5
                    )
                axes.vlines(estimate.value, at - 0.3, at + 0.3, color=colour)
            axes.set_yticks(range(len(groups)), [wrapped(_label(g), width / 4) for g in groups])
            axes.set(title=title, ylim=(len(groups) - 0.5, -0.5))
            axes.yaxis.grid(False)
        figure.supxlabel(unit)
        fit_text(figure)
    return figure
