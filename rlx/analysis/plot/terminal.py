"""Drawing a chart in characters with plotext, for a terminal over ssh."""

import itertools
import math
import os
import shutil
import sys

import numpy as np
import plotext

from rlx.analysis.plot.chart import Chart, LegendEntry, Panel
from rlx.analysis.text import format_score, tick_labels

_SYMBOLS = "*o+x#@%=abcdefghijklmnpqrstuvwyz"
_BASELINE_SYMBOLS = "-.~_^"
_ASCII_FRAME = str.maketrans("─│┌┐└┘┤├┬┴┼", "-|+++++++++")
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def print_chart(chart: Chart, clear: bool) -> None:
    """Print a chart, with the colours and characters that standard output supports."""
    is_terminal = sys.stdout.isatty()
    colour = is_terminal and not os.environ.get("NO_COLOR")
    unicode = "utf" in (sys.stdout.encoding or "").lower()
    text = render_text(chart, *shutil.get_terminal_size(), colour=colour, unicode=unicode)
    print(_CLEAR_SCREEN + text if clear and is_terminal else text, flush=True)


def render_text(chart: Chart, columns: int, rows: int, *, colour: bool, unicode: bool) -> str:
    """Draw a chart as text. Curves that colour cannot tell apart get symbols of their own."""
    entries = chart.legend()
    use_braille = unicode and (colour or len(entries) == 1)
    markers = {
        label: "braille" if use_braille and not entry.cycle else _SYMBOLS[index % len(_SYMBOLS)]
        for index, (label, entry) in enumerate(entries.items())
    }
    markers |= zip(chart.baseline_texts(), itertools.cycle(_BASELINE_SYMBOLS))
    output = [chart.title] if chart.title else []
    for panel in chart.panels:
        height = min(24, max(14, rows // len(chart.panels) - len(panel.lines) - 3))
        picture = _draw_panel(panel, entries, markers, max(30, columns - 1), height)
        output.append(": ".join(filter(None, [panel.title, panel.y_label])))
        output += [row.rstrip() for row in picture.string(colorless=not colour).splitlines()]
        for line in panel.lines:
            swatch = "━━" if markers[line.label] == "braille" else markers[line.label] * 2
            if colour:
                swatch = plotext.colorize(swatch, _pixel(entries[line.label])).string()
            latest = f": {format_score(line.curve.y[-1])}" if len(line.curve) else ""
            output.append(f"  {swatch} {entries[line.label].text}{latest}")
        for text, level in panel.baselines.items():
            output.append(f"  {markers[text] * 2} {text}: {format_score(level)}")
    text = "\n".join(output)
    return text if unicode else text.translate(_ASCII_FRAME).encode("ascii", "replace").decode()


def _draw_panel(
    panel: Panel, entries: dict[str, LegendEntry], markers: dict[str, str], width: int, height: int
) -> plotext.matrix:
    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(width, height)
    figure.theme("colorless")
    is_log = panel.x_scale == "log"
    all_x, all_y = [], list(panel.baselines.values())
    # Baselines come first, so that they cover no curve.
    end = max(float(line.curve.x[-1]) for line in panel.lines if len(line.curve)) / panel.x_unit
    for text, level in panel.baselines.items():
        marker = plotext.marker(markers[text])
        figure.draw(figure.signal([0.0, end], [level, level], marker=marker).lines())
    for line in panel.lines:
        if not len(line.curve):
            continue
        for points, symbol in (line.curve, markers[line.label]), (line.evaluations, "E"):
            if not points:
                continue
            x = (np.log10(points.x) if is_log else points.x / panel.x_unit).tolist()
            y = points.y.tolist()
            signal = figure.signal(x, y, marker=plotext.marker(symbol, _pixel(entries[line.label])))
            figure.draw(signal.lines() if points is line.curve else signal)
            all_x += x
            all_y += y
    _set_axis("x", 0.0 if panel.x_scale == "count" else min(all_x), max(all_x), width // 12)
    if panel.x_names:
        figure.ruler("x").ticks(list(range(len(panel.x_names))), list(panel.x_names))
    _set_axis("y", min(all_y), max(all_y), height // 3)
    figure.label(f"log10 {panel.x_label}" if is_log else panel.x_label, "x")
    return figure.build()


def _set_axis(axis: str, low: float, high: float, max_ticks: int) -> None:
    """Set the limits of an axis, and put its ticks at round numbers."""
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-9):
        margin = max(1.0, abs(low) / 10)
        low, high = low - margin, low + margin
    # Matplotlib's locators would do this, but a terminal plot should not wait for their import.
    min_step = (high - low) / max_ticks
    power = 10.0 ** math.floor(math.log10(min_step))
    step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= min_step)
    ticks = (np.arange(math.ceil(low / step), math.floor(high / step) + 1) * step).tolist()
    ruler = plotext.figure.ruler(axis)
    ruler.lim(float(low), float(high))
    ruler.ticks(ticks, tick_labels(ticks))


def _pixel(entry: LegendEntry) -> plotext.pixel:
    # Black would vanish on a dark terminal.
    rgb = tuple(bytes.fromhex(entry.colour[1:].replace("000000", "999999")))
    return plotext.pixel(foreground=rgb)
