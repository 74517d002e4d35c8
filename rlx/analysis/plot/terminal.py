"""Drawing a chart in characters, for a terminal over ssh."""

import math

import numpy as np
import plotext

from rlx.analysis.plot.content import Chart, Panel
from rlx.analysis.plot.legend import Entry, legend_entries
from rlx.analysis.text import format_score, tick_labels

_SYMBOLS = "*o+x#@%=abcdefghijklmnpqrstuvwyz"
_ASCII_FRAME = str.maketrans("─│┌┐└┘┤├┬┴┼", "-|+++++++++")


def render_text(chart: Chart, columns: int, rows: int, *, colour: bool, unicode: bool) -> str:
    """Draw a chart as text. Without colour, each curve gets a symbol of its own."""
    entries = legend_entries(chart)
    fine = unicode and (colour or len(entries) == 1)
    symbols = {label: _SYMBOLS[at % len(_SYMBOLS)] for at, label in enumerate(entries)}
    parts = [chart.title] if chart.title else []
    for panel in chart.panels:
        height = min(24, max(14, rows // len(chart.panels) - len(panel.lines) - 3))
        parts.append(": ".join(filter(None, [panel.title, panel.y_label])))
        markers = {
            label: "braille" if fine and not entry.lap else symbols[label]
            for label, entry in entries.items()
        }
        picture = _draw_panel(panel, entries, markers, (max(30, columns - 1), height))
        parts += [row.rstrip() for row in picture.string(colorless=not colour).splitlines()]
        for line in panel.lines:
            key = "━━" if markers[line.label] == "braille" else markers[line.label] * 2
            if colour:
                key = plotext.colorize(key, _pixel(entries[line.label])).string()
            latest = f": {format_score(line.curve.y[-1])}" if len(line.curve) else ""
            parts.append(f"  {key} {entries[line.label].text}{latest}")
    text = "\n".join(parts)
    return text if unicode else text.translate(_ASCII_FRAME).encode("ascii", "replace").decode()


def _draw_panel(
    panel: Panel, entries: dict[str, Entry], markers: dict[str, str], size: tuple[int, int]
) -> plotext.matrix:
    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(*size)
    figure.theme("colorless")
    along = np.log10 if panel.x_scale == "log" else lambda x: x / panel.x_unit
    drawn = [line for line in panel.lines if len(line.curve)]
    shown = [line.curve for line in drawn] + [
        line.evaluations for line in drawn if line.evaluations
    ]
    for line in drawn:
        pixel = _pixel(entries[line.label])
        x, y = along(line.curve.x).tolist(), line.curve.y.tolist()
        figure.draw(figure.signal(x, y, marker=plotext.marker(markers[line.label], pixel)).lines())
        if line.evaluations:
            x, y = along(line.evaluations.x).tolist(), line.evaluations.y.tolist()
            figure.draw(figure.signal(x, y, marker=plotext.marker("E", pixel)))
    x = along(np.concatenate([points.x for points in shown]))
    _set_ruler("x", 0.0 if panel.x_scale == "count" else x.min(), x.max(), size[0] // 12)
    if panel.x_names:
        figure.ruler("x").ticks(list(range(len(panel.x_names))), list(panel.x_names))
    low, high = min(each.y.min() for each in shown), max(each.y.max() for each in shown)
    _set_ruler("y", low, high, size[1] // 3)
    figure.label("log10 " * (panel.x_scale == "log") + panel.x_label, "x")
    return figure.build()


def _set_ruler(axis: str, low: float, high: float, most_ticks: int) -> None:
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-9):
        margin = max(1.0, abs(low) / 10)
        low, high = low - margin, low + margin
    least_step = (high - low) / most_ticks
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least_step)
    ticks = (np.arange(math.ceil(low / step), math.floor(high / step) + 1) * step).tolist()
    ruler = plotext.figure.ruler(axis)
    ruler.lim(float(low), float(high))
    ruler.ticks(ticks, tick_labels(ticks))


def _pixel(entry: Entry) -> plotext.pixel:
    # Black would vanish on a dark terminal.
    red_green_blue = tuple(bytes.fromhex(entry.colour[1:].replace("000000", "999999")))
    return plotext.pixel(foreground=red_green_blue)
