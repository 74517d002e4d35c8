"""Drawing a chart with Matplotlib, with no display and no pyplot."""

import io
import logging
import math
import textwrap
import warnings
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import Formatter, MaxNLocator

from rlx.analysis.options import PlotOptions
from rlx.analysis.plot.chart import Chart, Line, Panel
from rlx.analysis.plot.legend import Entry, legend_entries
from rlx.analysis.text import tick_labels
from rlx.errors import InputError

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "rlx",
}
_MARKERS = ("", "o", "s", "^", "v", "P", "*", "<", ">")
_GREY = "#555555"
_FEW_POINTS = 20
_MOST_PIXELS = 200e6

log = logging.getLogger(__name__)


def render(chart: Chart, options: PlotOptions, suffix: str) -> bytes:
    """The figure as the contents of a file with this suffix."""
    image = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always", UserWarning)
        figure = draw(chart, options)
        if figure.get_figwidth() * figure.get_figheight() * options.dpi**2 > _MOST_PIXELS:
            raise InputError("The figure is too large. Lower dpi, width or height, or use by=.")
        figure.savefig(image, format=suffix[1:].lower(), dpi=options.dpi)
    said = " ".join(str(complaint.message) for complaint in complaints)
    if "missing from" in said and suffix.lower() != ".svg":
        log.warning("The font lacks some characters of the labels. An .svg keeps them as text.")
    if "collapsed to zero" in said:
        log.warning("The figure is too small for its contents. Raise width and height.")
    return image.getvalue()


def draw(chart: Chart, options: PlotOptions) -> Figure:
    """Draw a chart as a matplotlib figure."""
    count = len(chart.panels)
    columns = count if count <= 3 else math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    width, height = (6.4, 3.8) if count == 1 else (4.0 * columns, 3.0 * rows)
    figure = Figure((options.width or width, options.height or height), layout="constrained")
    FigureCanvasAgg(figure)
    entries = legend_entries(chart)
    for place, panel in enumerate(chart.panels):
        axes = figure.add_subplot(rows, columns, place + 1)
        _draw_panel(axes, panel, entries, figure.get_figwidth() / columns)
        if place % columns == 0:
            fits = "\n" not in _wrapped(chart.y_label, figure.get_figheight() / rows - 0.6)
            axes.set_ylabel(chart.y_label if fits else ",\n".join(chart.y_label.rsplit(", ", 1)))
    if chart.title:
        figure.suptitle(_wrapped(chart.title, figure.get_figwidth()))
    legend = _add_legend(figure, _legend_items(chart, entries))
    if options.height is None:
        figure.set_figheight(height + legend.get_window_extent().height / figure.dpi)
    return figure


def _draw_panel(axes: Axes, panel: Panel, entries: dict[str, Entry], inches: float) -> None:
    for line in panel.lines:
        if len(line.curve):
            _draw_line(axes, line, entries[line.label], panel)
    # The band of few seeds can dwarf the data, so it has little say in the limits.
    bottom, top = axes.get_ylim()
    for line in panel.lines:
        if line.pooled:
            x, colour = line.curve.x / panel.x_unit, entries[line.label].colour
            axes.fill_between(x, line.pooled.low, line.pooled.high, color=colour, alpha=0.18, lw=0)
    slack = 0.4 * (top - bottom)
    axes.set_ylim(max(axes.get_ylim()[0], bottom - slack), min(axes.get_ylim()[1], top + slack))
    axes.set_xlim(left=min(0, axes.dataLim.x0))
    axes.set_title(_wrapped(panel.title, inches - 0.8))
    axes.set_xlabel(panel.x_label)
    whole = axes.get_xlim()[1] >= 3
    ticks = min(8, max(3, int(inches * 1.3)))
    axes.xaxis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 2.5, 5, 10], integer=whole))
    axes.xaxis.set_major_formatter(_ShortTicks())
    axes.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(_ShortTicks())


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
    style.update(lw=1.7 if len(panel.lines) <= 8 else 1.1, zorder=3)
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
    return {"color": entry.colour, "marker": _MARKERS[entry.lap % len(_MARKERS)], "ms": 4}


def _legend_items(chart: Chart, entries: dict[str, Entry]) -> list[tuple[Artist, str]]:
    items: list[tuple[Artist, str]] = [
        (Line2D([], [], lw=1.7, **_line_style(entry)), entry.text) for entry in entries.values()
    ]
    lines = [line for panel in chart.panels for line in panel.lines]
    if any(line.pooled and np.isfinite(line.pooled.low).any() for line in lines):
        items.append((Patch(color=_GREY, alpha=0.18, lw=0), chart.band_label))
    if any(line.pooled and (line.pooled.runs < line.runs).any() for line in lines):
        items.append((Line2D([], [], color=_GREY, ls=":"), "fewer runs got this far"))
    if any(line.evaluations for line in lines):
        marker = Line2D([], [], color=_GREY, ls="", marker="D", ms=4.5, mfc="white")
        items.append((marker, "evaluation"))
    return items


def _add_legend(figure: Figure, items: list[tuple[Artist, str]]) -> Legend:
    """Below the panels, where it hides nothing, in as many columns as fit."""
    handles = [handle for handle, _ in items]
    texts = [_wrapped(text, figure.get_figwidth() - 0.6) for _, text in items]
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


def _wrapped(text: str, inches: float) -> str:
    return textwrap.fill(text, max(10, int(inches * 12)))


class _ShortTicks(Formatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        return tick_labels([x])[0]

    def format_ticks(self, values: list[float]) -> list[str]:
        return [label.replace("-", "\u2212") for label in tick_labels(values)]
