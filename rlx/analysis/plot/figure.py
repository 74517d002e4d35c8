"""Drawing a chart with Matplotlib, so that its text fits at any size. No display is needed."""

import contextlib
import io
import itertools
import logging
import math
import re
import textwrap
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Text
from matplotlib.ticker import AutoLocator, Formatter, LogLocator, MaxNLocator, NullFormatter

from rlx.analysis.curves import Pooled
from rlx.analysis.options import PlotOptions
from rlx.analysis.plot.chart import Chart, LegendEntry, Line, Panel
from rlx.analysis.text import tick_labels
from rlx.errors import InputError

_STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "figure.labelsize": "medium",
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "rlx",
}
_MAX_FONT, _MIN_FONT = 10.0, 5.0
_PANEL_ASPECT = 1.3  # width over height
_MAX_PIXELS = 200e6
_NOTEBOOK_DPI = 110
_MARKERS = ("", "o", "s", "^", "v", "P", "*", "<", ">")  # one for each cycle of the colours
_BASELINE_DASHES = ((5, 2), (6, 2, 1, 2), (2, 2), (10, 3), (6, 2, 1, 2, 1, 2), (1, 4))
_GREY = "#555555"
_MAX_MARKED_POINTS = 20  # a curve with no more points than this shows each of them
_LINE_BREAKS = re.compile(r"(?<=[ \-_/:.])|(?<=[a-z])(?=[A-Z])")

log = logging.getLogger(__name__)


class StyledFigure(Figure):
    """A figure that is saved in rlx's style, and shows itself in a notebook without pyplot."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with styled():
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        return to_bytes(lambda: self, _NOTEBOOK_DPI, ".png")


def render(chart: Chart, options: PlotOptions, suffix: str) -> bytes:
    """Draw a chart, and return it as the contents of a file with this suffix."""
    return to_bytes(lambda: draw(chart, options), options.dpi, suffix)


def to_bytes(make_figure: Callable[[], Figure], dpi: int, suffix: str) -> bytes:
    """Make a figure and save it. Matplotlib's warnings meanwhile are reported in rlx's terms."""
    image = io.BytesIO()
    with styled(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        figure = make_figure()
        if figure.get_figwidth() * figure.get_figheight() * dpi**2 > _MAX_PIXELS:
            raise InputError("The figure is too large. Lower dpi, width or height, or use by=.")
        figure.savefig(image, format=suffix[1:].lower(), dpi=dpi)
    messages = " ".join(str(warning.message) for warning in caught)
    if "missing from" in messages and suffix.lower() != ".svg":
        log.warning("The font lacks some characters of the labels. An .svg keeps them as text.")
    if "collapsed to zero" in messages:
        log.warning("The figure is too small for its contents. Raise width and height.")
    return image.getvalue()


def draw(chart: Chart, options: PlotOptions) -> Figure:
    """Draw a chart as a Matplotlib figure."""
    count = len(chart.panels)
    columns = chart.columns or _grid_columns(count, options.width, options.height)
    rows = math.ceil(count / columns)
    usual_width, max_height = (6.4, 3.8) if count == 1 else (4.0, 3.0)
    panel_width = options.width / columns if options.width else usual_width
    panel_height = min(max_height, max(1.1, 0.78 * panel_width))
    width, height = panel_width * columns, options.height or panel_height * rows
    with styled(width, panel_width, height / rows):
        figure, entries = new_figure(width, height), chart.legend()
        for number, panel in enumerate(chart.panels, 1):
            axes = figure.add_subplot(rows, columns, number)
            _draw_panel(axes, panel, entries)
            _draw_baselines(axes, panel, chart)
        _label_panels(figure, chart, columns)
        legend = _add_legend(figure, _legend_items(chart, entries))
        if options.height is None:
            figure.set_figheight(height + legend.get_window_extent().height / figure.dpi)
        fit_text(figure)
    return figure


def styled(
    width: float = math.inf, panel_width: float = math.inf, panel_height: float = math.inf
) -> contextlib.AbstractContextManager[None]:
    """Return a context with rlx's style, scaled to a figure and panels of these sizes in inches."""
    font = min(_MAX_FONT, 4 + 1.25 * width, 3.6 + 2.4 * panel_width, 3 + 3.2 * panel_height)
    font = max(_MIN_FONT, round(2 * font) / 2)
    scale = font / _MAX_FONT
    style: dict[Any, Any] = {
        **_STYLE,
        "font.size": font,
        "axes.titlesize": font * 1.1,
        "legend.fontsize": max(_MIN_FONT, font * 0.9),
        "lines.linewidth": 1.7 * scale,
        "axes.linewidth": 0.8 * scale,
        "axes.labelpad": 4 * scale**2,
        "axes.titlepad": 6 * scale**2,
        **{f"{axis}tick.major.{what}": 3.5 * scale**2 for axis in "xy" for what in ("size", "pad")},
        **{f"figure.constrained_layout.{axis}_pad": 0.04 * scale for axis in "wh"},
    }
    return matplotlib.rc_context(style)


def new_figure(width: float, height: float) -> Figure:
    """Return an empty figure that does not depend on pyplot."""
    figure = StyledFigure((width, height), layout="constrained")
    FigureCanvasAgg(figure)
    return figure


def wrapped(text: str, inches: float) -> str:
    """Break text into lines of about this width, at the current font size."""
    return textwrap.fill(text, max(10, int(inches * 120 / matplotlib.rcParams["font.size"])))


def _grid_columns(count: int, width: float | None, height: float | None) -> int:
    """Return the columns that make the panels largest, or else the figure about square."""
    if width and height and (count > 3 or height > width):

        def panel_size(columns: int) -> float:
            return min(width / columns / _PANEL_ASPECT, height / math.ceil(count / columns))

        return max(range(1, count + 1), key=panel_size)
    usual = count if count <= 3 else math.ceil(math.sqrt(count))
    return max(1, min(usual, int(width / 1.05))) if width else usual


def _draw_panel(axes: Axes, panel: Panel, entries: dict[str, LegendEntry]) -> None:
    for line in panel.lines:
        entry = entries[line.label]
        if len(line.curve):
            _draw_raw_points(axes, line, entry.colour, panel.x_unit)
            _draw_curve(axes, line, entry, panel)
        if line.pooled:
            _draw_band(axes, line.curve.x / panel.x_unit, line.pooled, entry.colour)
    if panel.x_scale == "count":
        axes.set_xlim(left=min(0, axes.dataLim.x0))
    if panel.x_scale == "log":
        axes.set_xscale("log")
    if panel.x_names:
        axes.set_xticks(range(len(panel.x_names)), panel.x_names)


def _draw_baselines(axes: Axes, panel: Panel, chart: Chart) -> None:
    for text, level in panel.baselines.items():
        axes.axhline(level, zorder=2.5, **_baseline_style(chart, text))
    if panel.baselines:
        axes.autoscale(axis="y")  # A level at the very edge of the panel gets a margin too.


def _baseline_style(chart: Chart, text: str) -> dict[str, Any]:
    dashes = _BASELINE_DASHES[chart.baseline_texts().index(text) % len(_BASELINE_DASHES)]
    return {
        "color": "#333333",
        "dashes": dashes,
        "lw": 0.65 * matplotlib.rcParams["lines.linewidth"],
    }


def _draw_raw_points(axes: Axes, line: Line, colour: str, x_unit: int) -> None:
    count = sum(map(len, line.raw))
    size = 3.0 if count < 300 else 1.8
    alpha = 0.3 if count < 300 else 0.22 if count < 2000 else 0.13
    for points in line.raw:
        (dots,) = axes.plot(points.x / x_unit, points.y, "o", color=colour, ms=size, mew=0)
        dots.set(alpha=alpha, zorder=1, rasterized=count > 500)


def _draw_curve(axes: Axes, line: Line, entry: LegendEntry, panel: Panel) -> None:
    x, y = line.curve.x / panel.x_unit, line.curve.y
    style = _line_style(entry)
    style["zorder"] = 3
    if len(panel.lines) > 8:
        style["lw"] *= 0.65
    if len(x) <= _MAX_MARKED_POINTS or x[0] == x[-1]:
        style["marker"] = style["marker"] or "o"
    elif style["marker"]:
        # Six markers, staggered so that those of neighbouring curves do not cover each other.
        stagger = panel.lines.index(line) * 0.38 % 1
        style["markevery"] = list(((np.arange(6) + stagger) / 6 * len(x)).astype(int))
    if line.pooled and (has_fewer_runs := line.pooled.runs < line.runs).any():
        axes.plot(x, np.where(has_fewer_runs, y, np.nan), ls=":", **style)
        y = np.where(has_fewer_runs, np.nan, y)
    axes.plot(x, y, **style)
    if line.went_silent:
        axes.plot(x[-1], y[-1], "X", color=entry.colour, ms=10, mec="white", zorder=5)
    if line.evaluations:
        x, y = line.evaluations.x / panel.x_unit, line.evaluations.y
        axes.plot(x, y, "D", color=entry.colour, ms=4.5, mfc="white", mew=1.2, zorder=4)


def _line_style(entry: LegendEntry) -> dict[str, Any]:
    marker, width = _MARKERS[entry.cycle % len(_MARKERS)], matplotlib.rcParams["lines.linewidth"]
    return {"color": entry.colour, "marker": marker, "ms": 2.35 * width, "lw": width}


def _draw_band(axes: Axes, x: np.ndarray, band: Pooled, colour: str) -> None:
    axes.fill_between(x, band.low, band.high, color=colour, alpha=0.18, lw=0)
    # The band of a point with no neighbour would have no width, so it is drawn as a bar.
    has_band = np.pad(np.isfinite(band.low), 1)
    if (alone := has_band[1:-1] & ~has_band[:-2] & ~has_band[2:]).any():
        axes.vlines(x[alone], band.low[alone], band.high[alone], color=colour, alpha=0.35, lw=4)


def _label_panels(figure: Figure, chart: Chart, columns: int) -> None:
    """Add titles and axis labels. One that neighbouring panels share is shown once."""
    panels = chart.panels
    shares_title = len(panels) > 1 and not chart.title and len({p.title for p in panels}) == 1
    shares_y = len(panels) > columns and len({panel.y_label for panel in panels}) == 1
    if title := panels[0].title if shares_title else chart.title:
        figure.suptitle(wrapped(title, figure.get_figwidth()))
    if shares_y:
        figure.supylabel(wrapped(panels[0].y_label, figure.get_figheight()))
    for index, (axes, panel) in enumerate(zip(figure.axes, panels, strict=True)):
        axes.set_title("" if shares_title else panel.title)
        below = index + columns
        if below >= len(panels) or panels[below].x_label != panel.x_label:
            axes.set_xlabel(panel.x_label)
        if not shares_y and (index % columns == 0 or panels[index - 1].y_label != panel.y_label):
            axes.set_ylabel(panel.y_label)


def _legend_items(chart: Chart, entries: dict[str, LegendEntry]) -> list[tuple[Artist, str]]:
    """Return a handle and a text for each label, and for each kind of mark that is in use."""
    items: list[tuple[Artist, str]] = [
        (Line2D([], [], **_line_style(entry)), entry.text) for entry in entries.values()
    ]
    items += [
        (Line2D([], [], **_baseline_style(chart, text)), text) for text in chart.baseline_texts()
    ]
    lines = [line for panel in chart.panels for line in panel.lines]
    banded = [line for line in lines if line.pooled and np.isfinite(line.pooled.low).any()]
    if labels := dict.fromkeys(line.band_label or chart.band_label for line in banded):
        is_clipped = any(line.pooled and line.pooled.is_clipped for line in banded)
        text = ", or ".join(labels) + (", clipped to the values reached" if is_clipped else "")
        items.append((Patch(color=_GREY, alpha=0.18, lw=0), text))
    if any(line.pooled and (line.pooled.runs < line.runs).any() for line in lines):
        items.append((Line2D([], [], color=_GREY, ls=":"), "fewer runs got this far"))
    if any(line.evaluations for line in lines):
        marker = Line2D([], [], color=_GREY, ls="", marker="D", ms=4.5, mfc="white")
        items.append((marker, "evaluation"))
    return items


def _add_legend(figure: Figure, items: list[tuple[Artist, str]]) -> Legend:
    """Add the legend below the panels, where it hides nothing, in as many columns as fit."""
    handles = [handle for handle, _ in items]
    texts = [wrapped(text, figure.get_figwidth() - 0.6) for _, text in items]
    columns = min(len(items), 6)
    while True:
        rows = math.ceil(len(items) / columns)
        columns = math.ceil(len(items) / rows)  # so that the rows are evenly filled
        # Matplotlib may leave out a label that starts with "_", so the texts are set afterwards.
        blanks = ["-"] * len(items)
        legend = figure.legend(
            handles, blanks, loc="outside lower center", ncols=columns, columnspacing=1.4
        )
        for label, text in zip(legend.get_texts(), texts, strict=True):
            label.set_text(text)
        if columns == 1 or legend.get_window_extent().width <= figure.bbox.width:
            return legend
        legend.remove()
        columns -= 1


def fit_text(figure: Figure) -> None:
    """Break long titles and labels into lines, and give each axis as many ticks as fit."""
    all_axes = [axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)]
    for axis in all_axes:
        if isinstance(axis.get_major_locator(), AutoLocator | LogLocator):
            axis.set_major_formatter(_ShortTickFormatter())
            axis.set_minor_formatter(NullFormatter())
    # `dimension` is 0 for text that runs along the panel's width, and 1 along its height.
    labels = [
        (label, label.get_text(), axes, dimension)
        for axes in figure.axes
        for label, dimension in [(axes.title, 0), (axes.xaxis.label, 0), (axes.yaxis.label, 1)]
    ]
    # A long label would squeeze its panel, so the panels are measured with short ones.
    for label, text, _, _ in labels:
        label.set_text(text[:1])
    figure.draw_without_rendering()
    for label, text, axes, dimension in labels:
        room = axes.bbox.size[dimension] * (0.97 if dimension == 0 else 1.05)
        _set_broken_text(label, text, room, dimension)
    for axis in all_axes:
        _thin_ticks(axis)


def _set_broken_text(label: Text, text: str, pixels: float, dimension: int) -> None:
    """Set a label's text, broken into lines of at most this many pixels."""

    def fits(line: str) -> bool:
        label.set_text(line.rstrip())
        return bool(label.get_window_extent().size[dimension] <= pixels)

    if fits(text):
        return
    lines = [""]
    for word in _LINE_BREAKS.split(text):
        # A word that is too long by itself is broken between any two characters.
        for piece in [word] if fits(word) else list(word):
            if lines[-1] and not fits(lines[-1] + piece):
                lines.append("")
            lines[-1] += piece
    label.set_text("\n".join(line.rstrip() for line in lines))


def _thin_ticks(axis: Axis) -> None:
    """Use fewer and fewer ticks until their labels fit. Names of categories are rotated instead."""
    locator, is_x = axis.get_major_locator(), isinstance(axis, XAxis)
    if not isinstance(locator, AutoLocator | LogLocator):
        if is_x and _ticks_overlap(axis):
            axis.set_tick_params(labelrotation=90)
        return
    steps = [1, 2, 2.5, 5, 10] if is_x else [1, 2, 5, 10]
    integer = is_x and axis.get_view_interval()[1] >= 3
    for intervals in 8, 6, 5, 4, 3, 2, 1:
        if isinstance(locator, LogLocator):
            axis.set_major_locator(LogLocator(numticks=intervals + 1))
        else:
            axis.set_major_locator(MaxNLocator(intervals, steps=steps, integer=integer))
        if not _ticks_overlap(axis):
            return


def _ticks_overlap(axis: Axis) -> bool:
    dimension = 0 if isinstance(axis, XAxis) else 1
    low, high = sorted(axis.get_view_interval())
    ticks = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=True)
    boxes = [label.get_window_extent() for position, label in ticks if low <= position <= high]
    gap = 0.9 * matplotlib.rcParams["font.size"] * axis.figure.dpi / 72
    return any(b.min[dimension] - a.max[dimension] < gap for a, b in itertools.pairwise(boxes))


class _ShortTickFormatter(Formatter):
    """Labels ticks as 200k and 1.5M."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return tick_labels([x])[0]

    def format_ticks(self, values: list[float]) -> list[str]:
        # On a logarithmic axis a tiny tick is real, and must not be rounded to zero.
        is_log = isinstance(self.axis, Axis) and self.axis.get_scale() == "log"
        labels = map(self, values) if is_log else tick_labels(values)
        return [label.replace("-", "\N{MINUS SIGN}") for label in labels]
