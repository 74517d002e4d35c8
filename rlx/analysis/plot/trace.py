"""Drawing one episode of some traces: a panel for each observation, action and `info` value."""

import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from rlx.analysis.plot.figure import new_figure, styled, wrapped
from rlx.analysis.text import format_score, printable
from rlx.errors import InputError
from rlx.runs.trace import Trace, read_trace

_MAX_PANELS_PER_GROUP = 12
_MAX_ROWS = 6
_PANEL_WIDTH, _PANEL_HEIGHT = 5.0, 1.35
_RETURN = "return so far"

log = logging.getLogger(__name__)


def draw_traces(
    paths: Sequence[str | os.PathLike[str]], labels: Sequence[str] | None = None, episode: int = 0
) -> Figure:
    """Draw an episode over time. Several traces are overlaid, and `labels` name them in order."""
    files = [Path(path) for path in paths]
    if labels and len(labels) != len(files):
        raise InputError(
            f"labels= has {len(labels)} names for {len(files)} traces. Give one for each."
        )
    traces = [_read_episode(file, episode) for file in files]
    names = _panel_names(traces)
    columns = math.ceil(len(names) / _MAX_ROWS)
    rows = math.ceil(len(names) / columns)
    width = max(_PANEL_WIDTH * columns, 7.0)
    with styled(width, _PANEL_WIDTH, 1.5 * _PANEL_HEIGHT):
        figure = new_figure(width, _PANEL_HEIGHT * rows + 0.6 + 0.2 * len(traces))
        for number, name in enumerate(names):
            column, row = divmod(number, rows)
            first = figure.axes[0] if figure.axes else None
            axes = figure.add_subplot(rows, columns, row * columns + column + 1, sharex=first)
            _draw_panel(axes, name, traces)
            is_lowest = row == rows - 1 or number == len(names) - 1
            axes.tick_params(labelbottom=is_lowest)
            axes.set_xlabel(f"Step of episode {episode}" if is_lowest else "")
        texts = [
            wrapped(f"{printable(label)}: return {_return_of(trace)}", width)
            for label, trace in zip(labels or _default_labels(files), traces, strict=True)
        ]
        handles = [Line2D([], [], **_line_style(number)) for number in range(len(traces))]
        figure.legend(handles, texts, loc="outside upper center")
    return figure


def _read_episode(path: Path, episode: int) -> Trace:
    episodes = read_trace(path).episodes()
    if episode not in episodes:
        raise InputError(
            f"{path} has no episode {episode}. Choose one from {min(episodes)} to {max(episodes)}."
        )
    return episodes[episode]


def _default_labels(files: list[Path]) -> list[str]:
    stems = [file.stem for file in files]
    return stems if len(set(stems)) == len(stems) else list(map(str, files))


def _return_of(trace: Trace) -> str:
    return format_score(float(trace.columns["reward"].sum()))


def _panel_names(traces: list[Trace]) -> list[str]:
    def first_of(group: str) -> list[str]:
        names = list(dict.fromkeys(name for trace in traces for name in trace.names(group)))
        if len(names) > _MAX_PANELS_PER_GROUP:
            message = "Only the first %s of the %s columns %s/* are drawn."
            log.warning(message, _MAX_PANELS_PER_GROUP, len(names), group)
        return names[:_MAX_PANELS_PER_GROUP]

    return [*first_of("observation"), *first_of("action"), "reward", _RETURN, *first_of("info")]


def _line_style(number: int) -> dict[str, Any]:
    # Later traces are dashed, so that an earlier one shows through where they agree.
    dashes = ("-", "--", ":", "-.")[number % 4]
    return {"color": f"C{number}", "linestyle": dashes, "linewidth": 1.2}


def _draw_panel(axes: Axes, name: str, traces: list[Trace]) -> None:
    for number, trace in enumerate(traces):
        values = np.cumsum(trace.columns["reward"]) if name == _RETURN else trace.columns.get(name)
        if values is None:
            continue
        # A value between two empty cells has no line, and needs a mark.
        has_gaps = len(values) == 1 or np.isnan(values).any()
        axes.plot(
            trace.columns["step"],
            values,
            marker="." if has_gaps else "",
            drawstyle="steps-post" if name.startswith("action/") else "default",
            **_line_style(number),
        )
    axes.set_title(wrapped(printable(name), _PANEL_WIDTH), loc="left", fontsize="medium", pad=3)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(3))
