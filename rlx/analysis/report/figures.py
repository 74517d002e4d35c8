"""The figures across environments: aggregate metrics, performance profiles, sample efficiency."""

import dataclasses

import numpy as np
from matplotlib.figure import Figure

from rlx.analysis.options import PlotOptions
from rlx.analysis.plot.content import Chart, Line, Panel
from rlx.analysis.plot.curves import Points, Pooled
from rlx.analysis.plot.figure import render
from rlx.analysis.plot.layout import fit_text, new_figure, saved, styled, wrapped
from rlx.analysis.plot.legend import COLOURS
from rlx.analysis.report.aggregate import METRICS, Aggregate, Curve
from rlx.analysis.report.references import HUMAN_RULE
from rlx.errors import InputError

_BAND = "95% bootstrap interval"


def render_aggregate(aggregate: Aggregate, kind: str, options: PlotOptions, suffix: str) -> bytes:
    """One of the three figures, as the contents of a file with this suffix."""
    is_atari = all(each.rule == HUMAN_RULE for each in aggregate.references)
    unit = "Human-normalised score" if is_atari else "Normalised score"
    if kind == "metrics":
        return saved(lambda: _draw_metrics(aggregate, unit, options), options.dpi, suffix)
    lines = [_line(group.label, getattr(group, kind)) for group in aggregate.groups]
    panel = Panel("", lines, f"{unit}, τ", 1, "Fraction of runs above τ", "linear")
    if kind == "efficiency":
        if not any(line.curve for line in lines):
            raise InputError("The runs have no stage of training in common. Try score=train.")
        x_label = "Timesteps" if aggregate.budget else "Fraction of each environment's budget"
        panel = dataclasses.replace(panel, x_label=x_label, y_label=f"{unit}, IQM", x_scale="count")
    return render(Chart("", _BAND, [panel]), options, suffix)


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
            axes.set_yticks(range(len(groups)), [wrapped(g.label, width / 4) for g in groups])
            axes.set(title=title, ylim=(len(groups) - 0.5, -0.5))
            axes.yaxis.grid(False)
        figure.supxlabel(unit)
        fit_text(figure)
    return figure
