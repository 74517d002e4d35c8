"""Drawing a chart with Matplotlib, with no display and no pyplot."""

import math
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from rlx.analysis.options import PlotOptions
from rlx.analysis.plot.content import Chart, Line, Panel
from rlx.analysis.plot.curves import Pooled
from rlx.analysis.plot.layout import fit_text, grid_columns, new_figure, saved, styled, wrapped
from rlx.analysis.plot.legend import Entry, legend_entries

_MARKERS = ("", "o", "s", "^", "v", "P", "*", "<", ">")
_GREY = "#555555"
_FEW_POINTS = 20


def render(chart: Chart, options: PlotOptions, suffix: str) -> bytes:
    """The chart as the contents of a file with this suffix."""
    return saved(lambda: draw(chart, options), options.dpi, suffix)


def draw(chart: Chart, options: PlotOptions) -> Figure:
    """Draw a chart as a matplotlib figure."""
    count = len(chart.panels)
    columns = chart.columns or grid_columns(count, options.width, options.height)
    rows = math.ceil(count / columns)
    panel_width = options.width / columns if options.width else 6.4 if count == 1 else 4.0
    panel_height = min(3.8 if count == 1 else 3.0, max(1.1, 0.78 * panel_width))
    size = panel_width * columns, options.height or panel_height * rows
    with styled(size[0], panel_width, size[1] / rows):
        figure, entries = new_figure(size), legend_entries(chart)
        for place, panel in enumerate(chart.panels):
            _draw_panel(figure.add_subplot(rows, columns, place + 1), panel, entries)
        _label_panels(figure, chart, columns)
        if chart.title:
            figure.suptitle(wrapped(chart.title, size[0]))
        legend = _add_legend(figure, _legend_items(chart, entries))
        if options.height is None:
            figure.set_figheight(size[1] + legend.get_window_extent().height / figure.dpi)
        fit_text(figure)
    return figure


def _draw_panel(axes: Axes, panel: Panel, entries: dict[str, Entry]) -> None:
    for line in panel.lines:
        if len(line.curve):
            _draw_line(axes, line, entries[line.label], panel)
        if line.pooled:
            _draw_band(axes, line.curve.x / panel.x_unit, line.pooled, entries[line.label].colour)
    if panel.x_scale == "count":
        axes.set_xlim(left=min(0, axes.dataLim.x0))
    if panel.x_scale == "log":
        axes.set_xscale("log")
    if panel.x_names:
        axes.set_xticks(range(len(panel.x_names)), panel.x_names)


def _draw_band(axes: Axes, x: np.ndarray, band: Pooled, colour: str) -> None:
    axes.fill_between(x, band.low, band.high, color=colour, alpha=0.18, lw=0)
    # A point with no neighbour would have a band of no width.
    has_band = np.pad(np.isfinite(band.low), 1)
    if (alone := has_band[1:-1] & ~has_band[:-2] & ~has_band[2:]).any():
        axes.vlines(x[alone], band.low[alone], band.high[alone], color=colour, alpha=0.35, lw=4)


def _label_panels(figure: Figure, chart: Chart, columns: int) -> None:
    """A label that neighbours share stands once."""
    panels, height = chart.panels, figure.get_figheight()
    rows = math.ceil(len(panels) / columns)
    one_title = len(panels) > 1 and not chart.title and len({each.title for each in panels}) == 1
    one_y = rows > 1 and len({each.y_label for each in panels}) == 1
    if one_title and panels[0].title:
        figure.suptitle(wrapped(panels[0].title, figure.get_figwidth()))
    if one_y:
        figure.supylabel(wrapped(chart.y_label, height))
    for place, (axes, panel) in enumerate(zip(figure.axes, panels, strict=True)):
        axes.set_title("" if one_title else panel.title)
        below = panels[place + columns : place + columns + 1]
        if not below or below[0].x_label != panel.x_label:
            axes.set_xlabel(panel.x_label)
        if not one_y and (place % columns == 0 or panels[place - 1].y_label != panel.y_label):
            axes.set_ylabel(panel.y_label)


def _draw_line(axes: Axes, line: Line, entry: Entry, panel: Panel) -> None:
    dots = sum(map(len, line.raw))
    for raw in line.raw:
        size, alpha = (3.0, 0.3) if dots < 300 else (1.8, 0.22 if dots < 2000 else 0.13)
        faint: dict[str, Any] = {
            "color": entry.colour,
            "ms": size,
            "alpha": alpha,
            "mew": 0,
            "zorder": 1,
        }
        axes.plot(raw.x / panel.x_unit, raw.y, "o", rasterized=dots > 500, **faint)
    x, y = line.curve.x / panel.x_unit, line.curve.y
    style = _line_style(entry)
    style.update(lw=style["lw"] * (1 if len(panel.lines) <= 8 else 0.65), zorder=3)
    if len(x) <= _FEW_POINTS or x[0] == x[-1]:
        style["marker"] = style["marker"] or "o"
    elif style["marker"]:
        # Staggered, so that the markers of neighbouring curves do not cover each other.
        stagger = panel.lines.index(line) * 0.38 % 1
        style["markevery"] = list(((np.arange(6) + stagger) / 6 * len(x)).astype(int))
    if line.pooled and (fewer := line.pooled.runs < line.runs).any():
        axes.plot(x, np.where(fewer, y, np.nan), ls=":", **style)
        y = np.where(fewer, np.nan, y)
    axes.plot(x, y, **style)
    if line.went_silent:
        axes.plot(x[-1], y[-1], "X", color=entry.colour, ms=10, mec="white", zorder=5)
    if line.evaluations:
        x, y = line.evaluations.x / panel.x_unit, line.evaluations.y
        axes.plot(x, y, "D", color=entry.colour, ms=4.5, mfc="white", mew=1.2, zorder=4)


def _line_style(entry: Entry) -> dict[str, Any]:
    marker, width = _MARKERS[entry.lap % len(_MARKERS)], matplotlib.rcParams["lines.linewidth"]
    return {"color": entry.colour, "marker": marker, "ms": 2.35 * width, "lw": width}


def _legend_items(chart: Chart, entries: dict[str, Entry]) -> list[tuple[Artist, str]]:
    items: list[tuple[Artist, str]] = [
        (Line2D([], [], **_line_style(entry)), entry.text) for entry in entries.values()
    ]
    lines = [line for panel in chart.panels for line in panel.lines]
    banded = [line for line in lines if line.pooled and np.isfinite(line.pooled.low).any()]
    if labels := dict.fromkeys(line.band_label or chart.band_label for line in banded):
        items.append((Patch(color=_GREY, alpha=0.18, lw=0), ", or ".join(labels)))
    if any(line.pooled and (line.pooled.runs < line.runs).any() for line in lines):
        items.append((Line2D([], [], color=_GREY, ls=":"), "fewer runs got this far"))
    if any(line.evaluations for line in lines):
        marker = Line2D([], [], color=_GREY, ls="", marker="D", ms=4.5, mfc="white")
        items.append((marker, "evaluation"))
    return items


def _add_legend(figure: Figure, items: list[tuple[Artist, str]]) -> Legend:
    """Below the panels, where it hides nothing, in as many columns as fit."""
    handles = [handle for handle, _ in items]
    texts = [wrapped(text, figure.get_figwidth() - 0.6) for _, text in items]
    columns = min(len(items), 6)
    while True:
        columns = math.ceil(len(items) / math.ceil(len(items) / columns))  # even rows
        # Matplotlib may leave out a label that starts with "_", so the texts are set afterwards.
        legend = figure.legend(
            handles,
            ["-"] * len(items),
            loc="outside lower center",
            ncols=columns,
            columnspacing=1.4,
        )
        for shown, text in zip(legend.get_texts(), texts, strict=True):
            shown.set_text(text)
        if columns == 1 or legend.get_window_extent().width <= figure.bbox.width:
            return legend
        legend.remove()
        columns -= 1
