"""What a plot shows, apart from how it is drawn."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from rlx.analysis.data.grouping import Group, group_runs
from rlx.analysis.data.loading import Run
from rlx.analysis.data.quantities import Quantities, choose_quantities
from rlx.analysis.data.smoothing import smooth
from rlx.analysis.options import PlotOptions
from rlx.analysis.plot.curves import Points, Pooled, pool, thin_curve, thin_scatter
from rlx.analysis.plot.evaluation_scores import evaluation_points
from rlx.analysis.text import duration, printable, short_number, time_unit
from rlx.errors import InputError
from rlx.runs.discovery import natural_order, rank_of, worker_of

_SCATTER_POINTS = 5000
_MOST_LINES_WITH_RAW = 4
_LARGEST_DRAWN = 1e100  # beyond this, variances and axis limits overflow
_BANDS = {"ci": "95% confidence interval", "std": "standard deviation", "range": "range of runs"}
_SMOOTHINGS = {"mean": "mean", "median": "median", "exponential": "exp. mean"}

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Line:
    """One labelled curve, with its raw points and its band."""

    label: str
    curve: Points
    raw: list[Points] = field(default_factory=list)
    runs: int = 1
    pooled: Pooled | None = None
    evaluations: Points | None = None
    remark: str = ""
    went_silent: bool = False


@dataclass(frozen=True)
class Panel:
    """The lines of one environment."""

    title: str
    lines: list[Line]
    x_label: str
    x_unit: int  # x is divided by this: seconds in the unit of a time axis, else 1


@dataclass(frozen=True)
class Chart:
    """All that a plot shows, before it is drawn."""

    title: str
    y_label: str
    band_label: str
    panels: list[Panel]


def build_chart(runs: Sequence[Run], options: PlotOptions) -> Chart:
    """The chart of some runs, grouped as the options say."""
    started = [run for run in runs if len(run.episodes)]
    by = options.by
    if by == "env" and len(started) == 1:
        by = "file"
    if by not in ("rank", "file"):
        return chart_of_groups(group_runs(runs, by), options)
    quantities = choose_quantities(started, options)
    word, part_of = ("rank", rank_of) if by == "rank" else ("env", worker_of)
    lines = []
    for run in started:
        prefix = f"{run.name}: {word}" if len(started) > 1 else word
        for line in _worker_lines(run, part_of, quantities, options):
            lines.append(
                (run.environment, dataclasses.replace(line, label=f"{prefix} {line.label}"))
            )
    return _assemble(lines, quantities, options)


def chart_of_groups(groups: Sequence[Group], options: PlotOptions) -> Chart:
    """The chart with one line for each group."""
    quantities = choose_quantities([run for group in groups for run in group.runs], options)
    if options.band is None:
        # The confidence interval of two runs is 13 times their range, and fills the panel.
        pairs = any(sum(len(run.episodes) > 0 for run in group.runs) == 2 for group in groups)
        options = dataclasses.replace(options, band="range" if pairs else "ci")
    lines = [
        (group.environment, _group_line(group, quantities, options))
        for group in groups
        if any(len(run.episodes) or run.state for run in group.runs)
    ]
    return _assemble(lines, quantities, options)


def _assemble(
    lines: Sequence[tuple[str | None, Line]], quantities: Quantities, options: PlotOptions
) -> Chart:
    if options.eval and quantities.y != "reward":
        raise InputError("eval=true overlays scores, so it needs y=reward.")
    by_environment: dict[str | None, list[Line]] = {}
    for environment, line in lines:
        by_environment.setdefault(environment, []).append(line)
    if len(by_environment) == 2 and None in by_environment:
        # VecMonitor names no environment; beside one that is named, it is meant as an overlay.
        unnamed = by_environment.pop(None)
        next(iter(by_environment.values())).extend(unnamed)
    panels = [
        _panel(environment or "", lines, quantities, options)
        for environment, lines in by_environment.items()
        if any(len(line.curve) for line in lines)
    ]
    if not panels:
        raise InputError(f"No episode ends by x_max={options.x_max:g} {quantities.x}. Raise it.")
    if options.eval and not any(line.evaluations for each in panels for line in each.lines):
        log.warning("eval=true: these runs have no evaluation scores to overlay")
    title = printable(options.title or "")
    if len(panels) == 1 and options.title is not None:
        title, panels = "", [dataclasses.replace(panels[0], title=title)]
    y_label = quantities.y_label
    if options.ylabel is not None:
        y_label = printable(options.ylabel)
    elif options.window > 1:
        y_label += f", {_SMOOTHINGS[options.smooth]} of {options.window:,}"
    return Chart(title, y_label, _BANDS.get(options.band or "none", ""), panels)


def _panel(title: str, lines: list[Line], quantities: Quantities, options: PlotOptions) -> Panel:
    crowded = len(lines) > _MOST_LINES_WITH_RAW or any(line.pooled for line in lines)
    if options.raw is False or (options.raw is None and crowded):
        lines = [dataclasses.replace(line, raw=[]) for line in lines]
    x_label, x_unit = quantities.x_label, 1
    if quantities.x == "walltime":
        unit, x_unit = time_unit(max(line.curve.x[-1] for line in lines if len(line.curve)))
        x_label += f" ({unit})"
    if options.xlabel is not None:
        x_label = printable(options.xlabel)
    return Panel(title, lines, x_label, x_unit)


def _points(x: np.ndarray, y: np.ndarray, quantities: Quantities) -> Points:
    shown = quantities.count_shown(x)
    x, y = x[:shown], y[:shown]
    if not (present := np.isfinite(y)).all():
        x, y = x[present], y[present]
    if len(y) and max(y.max(), -y.min()) > _LARGEST_DRAWN:
        y = y.clip(-_LARGEST_DRAWN, _LARGEST_DRAWN)
    return Points(x, y)


def _curve(points: Points, options: PlotOptions) -> Points:
    return thin_curve(Points(points.x, smooth(points.y, options.window, options.smooth)))


def _group_line(group: Group, quantities: Quantities, options: PlotOptions) -> Line:
    curves, raw = [], []
    for run in group.runs:
        x, y = quantities.x_values(run.episodes), quantities.y_values(run.episodes)
        if points := _points(x, y, quantities):
            curves.append(_curve(points, options))
            raw.append(thin_scatter(points, max(100, _SCATTER_POINTS // len(group.runs))))
    if not curves:
        return Line(group.label, Points(np.empty(0), np.empty(0)), remark="no episodes")
    pooled = pool(curves, options.band or "none") if len(curves) > 1 else None
    return Line(
        label=group.label,
        curve=pooled.mean if pooled else curves[0],
        raw=raw,
        runs=len(curves),
        pooled=pooled,
        evaluations=evaluation_points(group.runs, quantities) if options.eval else None,
    )


def _worker_lines(
    run: Run, part_of: Callable[[str], str], quantities: Quantities, options: PlotOptions
) -> Iterator[Line]:
    x, y = quantities.x_values(run.episodes), quantities.y_values(run.episodes)
    end = min(x[-1], quantities.x_max or np.inf)
    parts = [part_of(source) for source in run.episodes.sources]
    # A rank that never started has no file, but the settings count it.
    ranks = run.settings.get("hardware.ranks", 0) * run.settings.get("hardware.nodes", 1)
    expected = map(str, range(ranks if part_of is rank_of else 0))
    names = sorted({*parts, *expected}, key=natural_order)
    for name in names:
        its = np.array([part == name for part in parts])[run.episodes.source]
        points = _points(x[its], y[its], quantities)
        silent = bool(points) and _went_silent(points.x, end)
        remark = "" if points else "no episodes"
        if silent:
            shown = duration if quantities.x == "walltime" else short_number
            remark = f"silent after {shown(points.x[-1])}"
        with_scores = options.eval and name == names[0]
        yield Line(
            label=name,
            curve=_curve(points, options),
            raw=[thin_scatter(points, max(100, _SCATTER_POINTS // len(names)))],
            evaluations=evaluation_points([run], quantities) if with_scores else None,
            remark=remark,
            went_silent=silent,
        )


def _went_silent(x: np.ndarray, end: float) -> bool:
    """Whether the wait since a worker's last episode is far longer than any before it."""
    return bool(end - x[-1] > max(3 * np.diff(x, prepend=0).max(), 0.02 * end))
