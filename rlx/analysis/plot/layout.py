"""The style of figures, and making their text fit at any size."""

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
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import AutoLocator, Formatter, LogLocator, MaxNLocator, NullFormatter

from rlx.analysis.text import tick_labels
from rlx.errors import InputError

_STYLE: dict[Any, Any] = {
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
_LARGEST_FONT, _SMALLEST_FONT = 10.0, 5.0
_PANEL_SHAPE = 1.3  # width over height
_MOST_PIXELS = 200e6
_BREAKS = re.compile(r"(?<=[ \-_/:.])|(?<=[a-z])(?=[A-Z])")

log = logging.getLogger(__name__)


def saved(draw: Callable[[], Figure], dpi: int, suffix: str) -> bytes:
    """The figure that `draw` makes, as the contents of a file with this suffix."""
    image = io.BytesIO()
    with styled(), warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always", UserWarning)
        figure = draw()
        if figure.get_figwidth() * figure.get_figheight() * dpi**2 > _MOST_PIXELS:
            raise InputError("The figure is too large. Lower dpi, width or height, or use by=.")
        figure.savefig(image, format=suffix[1:].lower(), dpi=dpi)
    said = " ".join(str(complaint.message) for complaint in complaints)
    if "missing from" in said and suffix.lower() != ".svg":
        log.warning("The font lacks some characters of the labels. An .svg keeps them as text.")
    if "collapsed to zero" in said:
        log.warning("The figure is too small for its contents. Raise width and height.")
    return image.getvalue()


def styled(
    width: float = math.inf, panel_width: float = math.inf, panel_height: float = math.inf
) -> contextlib.AbstractContextManager[None]:
    """rlx's style, with text and lines that suit a figure and panels of these inches."""
    font = min(_LARGEST_FONT, 4 + 1.25 * width, 3.6 + 2.4 * panel_width, 3 + 3.2 * panel_height)
    font = max(_SMALLEST_FONT, round(2 * font) / 2)
    scale = font / _LARGEST_FONT
    sizes: dict[Any, Any] = {
        "font.size": font,
        "axes.titlesize": font * 1.1,
        "legend.fontsize": max(_SMALLEST_FONT, font * 0.9),
        "lines.linewidth": 1.7 * scale,
        "axes.linewidth": 0.8 * scale,
        "axes.labelpad": 4 * scale**2,
        "axes.titlepad": 6 * scale**2,
        **{f"{axis}tick.major.{what}": 3.5 * scale**2 for axis in "xy" for what in ("size", "pad")},
        **{f"figure.constrained_layout.{axis}_pad": 0.04 * scale for axis in "wh"},
    }
    return matplotlib.rc_context(_STYLE | sizes)


def new_figure(size: tuple[float, float]) -> Figure:
    """A figure that needs no display and no pyplot."""
    figure = Figure(size, layout="constrained")
    FigureCanvasAgg(figure)
    return figure


def grid_columns(count: int, width: float | None, height: float | None) -> int:
    """The number of columns that makes the panels largest, or the figure about square."""
    if width and height and (count > 3 or height > width):

        def panel_size(columns: int) -> float:
            return min(width / columns / _PANEL_SHAPE, height / math.ceil(count / columns))

        return max(range(1, count + 1), key=panel_size)
    usual = count if count <= 3 else math.ceil(math.sqrt(count))
    return max(1, min(usual, int(width / 1.05))) if width else usual


def wrapped(text: str, inches: float) -> str:
    """Text in lines of about this width, in the current style."""
    return textwrap.fill(text, max(10, int(inches * 120 / matplotlib.rcParams["font.size"])))


def fit_text(figure: Figure) -> None:
    """Give each panel the ticks that it has room for, and break its labels where they are long."""
    for axis in (each for axes in figure.axes for each in (axes.xaxis, axes.yaxis)):
        if isinstance(axis.get_major_locator(), AutoLocator | LogLocator):
            axis.set_major_formatter(_ShortTicks())
            axis.set_minor_formatter(NullFormatter())
    # A long label would squeeze the panel that it is to be measured against.
    labels = {
        label: (label.get_text(), axes, side)
        for axes in figure.axes
        for label, side in [(axes.title, 0), (axes.xaxis.label, 0), (axes.yaxis.label, 1)]
    }
    for label, (text, *_) in labels.items():
        label.set_text(text[:1])
    figure.draw_without_rendering()
    for label, (text, axes, side) in labels.items():
        _break_lines(label, text, (0.97, 1.05)[side] * axes.bbox.size[side], side)
    for axes in figure.axes:
        _thin_ticks(axes.xaxis, 0)
        _thin_ticks(axes.yaxis, 1)


def _break_lines(label: Text, text: str, pixels: float, side: int) -> None:
    def fits(line: str) -> bool:
        label.set_text(line.rstrip())
        return bool(label.get_window_extent().size[side] <= pixels)

    lines = [text] if fits(text) else [""]
    for piece in _BREAKS.split(text) if not lines[0] else []:
        # A piece that is too long by itself is broken anywhere.
        for part in [piece] if fits(piece) else piece:
            if lines[-1] and not fits(lines[-1] + part):
                lines.append("")
            lines[-1] += part
    label.set_text("\n".join(line.rstrip() for line in lines))


def _thin_ticks(axis: Axis, side: int) -> None:
    locator = axis.get_major_locator()
    if not isinstance(locator, AutoLocator | LogLocator):
        if side == 0 and _is_crowded(axis, side):
            axis.set_tick_params(labelrotation=90)
        return
    whole = side == 0 and axis.get_view_interval()[1] >= 3
    for most in 8, 6, 5, 4, 3, 2, 1:
        if isinstance(locator, LogLocator):
            axis.set_major_locator(LogLocator(numticks=most + 1))
        else:
            steps = [1, 2, 2.5, 5, 10] if side == 0 else [1, 2, 5, 10]
            axis.set_major_locator(MaxNLocator(most, steps=steps, integer=whole))
        if not _is_crowded(axis, side):
            return


def _is_crowded(axis: Axis, side: int) -> bool:
    low, high = sorted(axis.get_view_interval())
    ticks = zip(axis.get_majorticklocs(), axis.get_majorticklabels(), strict=True)
    boxes = [label.get_window_extent() for at, label in ticks if low <= at <= high]
    gap = 0.9 * matplotlib.rcParams["font.size"] * axis.figure.dpi / 72
    return any(b.min[side] - a.max[side] < gap for a, b in itertools.pairwise(boxes))


class _ShortTicks(Formatter):
    def __call__(self, x: float, pos: int | None = None) -> str:
        return tick_labels([x])[0]

    def format_ticks(self, values: list[float]) -> list[str]:
        # Only on a linear axis is a tiny tick a rounding error.
        is_log = isinstance(self.axis, Axis) and self.axis.get_scale() == "log"
        labels = map(self, values) if is_log else tick_labels(values)
        return [label.replace("-", "\u2212") for label in labels]
