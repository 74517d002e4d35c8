"""Final scores against a setting that was swept."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rlx.analysis.data.grouping import Group, group_runs, setting_text
from rlx.analysis.data.loading import Run, independent
from rlx.analysis.options import PlotOptions
from rlx.analysis.plot.content import Line, Panel
from rlx.analysis.plot.curves import Points, pool_values
from rlx.analysis.text import printable, rounded_numbers
from rlx.errors import InputError
from rlx.runs.discovery import natural_order

_LOG_SPAN = 20.0


def sensitivity_panels(
    finals: Mapping[Run, float], cut: Collection[Run], key: str, options: PlotOptions
) -> list[Panel]:
    """A panel for each environment, with a dot for each run and a line through their means.

    `cut` has the runs whose value is of an evaluation in which eval.max_steps cut episodes.
    """
    runs = [run for run in finals if key in run.settings]
    if finals and not runs:
        raise InputError(f"No run that has {key} has a value of y yet. Wait, or choose another y=.")
    groups = group_runs(runs, options.by, but=key)
    places, axis = _axis(runs, key)
    if not options.by and all(len({places[run] for run in each.runs}) == 1 for each in groups):
        # In a search all settings change at once, so no two runs would share a line.
        groups = group_runs(runs, "algo")
    return [
        Panel(
            environment or "",
            [
                dataclasses.replace(
                    _line(each, places, finals, options),
                    is_cut=any(run in cut for run in each.runs),
                )
                for each in groups
                if each.environment == environment
            ],
            printable(key),
            1,
            **axis,
        )
        for environment in dict.fromkeys(group.environment for group in groups)
    ]


def _axis(runs: Sequence[Run], key: str) -> tuple[dict[Run, float], dict[str, Any]]:
    """Each run's x, and the fields of a Panel that describe the axis."""
    values = {run: run.settings[key] for run in runs}
    if all(type(each) in (int, float) and np.isfinite(each) for each in values.values()):
        low, high = min(values.values(), default=0), max(values.values(), default=0)
        return values, {"x_scale": "log" if low > 0 and high / low >= _LOG_SPAN else "linear"}
    texts = sorted({setting_text(run, key) for run in runs}, key=_by_size)
    places = {run: float(texts.index(setting_text(run, key))) for run in runs}
    return places, {"x_scale": "linear", "x_names": list(rounded_numbers(texts).values())}


def _by_size(text: str) -> tuple[list[str], float]:
    """lin_1e-4 comes before lin_0.001."""
    shape, _, number = text.rpartition("_")
    try:
        return [shape], float(number)
    except ValueError:
        return natural_order(text), 0.0


def _line(
    group: Group, places: Mapping[Run, float], finals: Mapping[Run, float], options: PlotOptions
) -> Line:
    x, y = np.array([(places[run], finals[run]) for run in group.runs], float).T
    grid = np.unique(x)
    samples = [
        (place, np.mean([finals[run] for run in shared]))
        for place in grid
        for shared in independent([run for run in group.runs if places[run] == place])
    ]
    rows = np.array([np.where(grid == place, value, np.nan) for place, value in samples])
    pooled = pool_values(grid, rows, options.band or "none")
    # Runs that differ in number have not stopped early, which is what a dotted line would say.
    counts, pooled = pooled.runs, dataclasses.replace(pooled, runs=np.ones(len(grid)))
    count = f"{counts.min()} to {counts.max()}" if counts.min() < counts.max() else counts.max()
    remark = f"{count} runs a point" if counts.max() > 1 else ""
    if len(samples) < len(group.runs):
        remark = f"{len(group.runs)} runs, {count} independent a point"
    raw = [Points(x, y)] if options.raw is not False else []
    return Line(group.label, pooled.mean, raw, pooled=pooled, remark=remark)
