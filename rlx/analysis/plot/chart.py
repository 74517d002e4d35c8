"""From runs to the panels and lines of a plot."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from rlx.analysis.data.grouping import Group, group_runs, swept_key
from rlx.analysis.data.loading import Run, independent
from rlx.analysis.data.quantities import Quantities, choose_quantities, split_y
from rlx.analysis.data.smoothing import smooth
from rlx.analysis.options import WINDOW, X_AXES, PlotOptions
from rlx.analysis.plot.content import Chart, Line, Panel
from rlx.analysis.plot.curves import Points, Pooled, one_for_each_x, pool, thin_curve, thin_scatter
from rlx.analysis.plot.sensitivity import sensitivity_panels
from rlx.analysis.text import format_duration, printable, short_number, time_unit
from rlx.errors import InputError
from rlx.runs.discovery import natural_order, rank_of, worker_of

_SCATTER_POINTS = 5000
_MOST_LINES_WITH_RAW = 4
_LARGEST_DRAWN = 1e100  # beyond this, variances and axis limits overflow
_BANDS = {"ci": "95% confidence interval", "std": "standard deviation", "range": "range of runs"}
_SMOOTHINGS = {"mean": "mean", "median": "median", "exponential": "exp. mean"}

log = logging.getLogger(__name__)


def build_chart(runs: Sequence[Run], options: PlotOptions) -> Chart:
    """The chart of some runs: a panel for each quantity and environment."""
    if options.by == "env" and sum(len(run.episodes) > 0 for run in runs) == 1:
        options = dataclasses.replace(options, by="file")
    swept = None if options.x in (None, *X_AXES) else swept_key(str(options.x), runs)
    if options.by in ("rank", "file") and not swept:
        return _chart(runs, options, lambda *how: _curve_panels(_worker_lines(runs, *how), *how))
    if swept is None:
        return chart_of_groups(group_runs(runs, options.by), options)
    options = dataclasses.replace(options, band=options.band or "range")
    if unfinished := sum(run.state not in (None, "finished") for run in runs):
        log.warning(
            "%s of these runs had not finished. state=finished leaves them out.", unfinished
        )

    def panels(quantities: Quantities, options: PlotOptions) -> list[Panel]:
        curves = {run: _run_curve(run, quantities, options)[1] for run in runs}
        finals = {
            run: float(curve.y[-1])
            for run, curve in curves.items()
            if curve and quantities.inherited(run) < len(quantities.values(run)[0])
        }
        cut = [run for run in finals if quantities.source == "evaluations" and _is_cut([run], -1)]
        return sensitivity_panels(finals, cut, swept, options)

    return _chart(runs, options, panels)


def chart_of_groups(groups: Sequence[Group], options: PlotOptions) -> Chart:
    """The chart with one line for each group."""
    if options.band is None:
        # The confidence interval of two runs is 13 times their range, and fills the panel.
        sizes = [len(independent([run for run in g.runs if len(run.episodes)])) for g in groups]
        if not any(sizes):  # Only what is logged by step can be drawn.
            sizes = [len(independent(group.runs)) for group in groups]
        options = dataclasses.replace(options, band="range" if 2 in sizes else "ci")

    def panels(quantities: Quantities, options: PlotOptions) -> list[Panel]:
        def is_shown(run: Run) -> bool:
            return bool(len(run.episodes) or run.state or len(quantities.values(run)[0]))

        shown = [group for group in groups if any(map(is_shown, group.runs))]
        lines = [(each.environment, _group_line(each, quantities, options)) for each in shown]
        return _curve_panels(lines, quantities, options)

    return _chart([run for group in groups for run in group.runs], options, panels)


def _chart(
    runs: Sequence[Run],
    options: PlotOptions,
    panels_of: Callable[[Quantities, PlotOptions], list[Panel]],
) -> Chart:
    rows, has_returns = [], False
    for y in split_y(runs, options.y):
        quantities = choose_quantities(runs, dataclasses.replace(options, y=y))
        has_returns |= quantities.y == "reward"
        window = options.window or (WINDOW if quantities.is_per_episode else 1)
        overlays = options.eval and quantities.y == "reward"
        panels = panels_of(quantities, dataclasses.replace(options, window=window, eval=overlays))
        if not panels:
            raise InputError(
                f"No episode ends by x_max={options.x_max:g} {quantities.x}. Raise it."
                if quantities.is_per_episode
                else f"y={y} has no value by x_max={options.x_max:g} {quantities.x}. Raise it."
            )
        label = quantities.y_label + f", {_SMOOTHINGS[options.smooth]} of {window:,}" * (window > 1)
        labels = {"y_label": label if options.ylabel is None else printable(options.ylabel)}
        labels |= {} if options.xlabel is None else {"x_label": printable(options.xlabel)}
        rows.append([dataclasses.replace(panel, **labels) for panel in panels])  # type: ignore[arg-type]
    if options.eval and not has_returns:
        raise InputError("eval=true overlays scores, so it needs y=reward.")
    panels, title = [panel for row in rows for panel in row], printable(options.title or "")
    if options.eval and not any(line.evaluations for each in panels for line in each.lines):
        log.warning("eval=true: these runs have no evaluation scores to overlay")
    if len(panels) == 1 and options.title is not None:
        title, panels = "", [dataclasses.replace(panels[0], title=title)]
    is_grid = len(rows) > 1 and len({*map(len, rows)}) == 1 and 1 < len(rows[0]) <= 6
    return Chart(
        title, _BANDS.get(options.band or "", ""), panels, len(rows[0]) if is_grid else None
    )


def _curve_panels(
    lines: Sequence[tuple[str | None, Line]], quantities: Quantities, options: PlotOptions
) -> list[Panel]:
    by_environment: dict[str | None, list[Line]] = {}
    for environment, line in lines:
        by_environment.setdefault(environment, []).append(line)
    if len(by_environment) == 2 and None in by_environment:
        # VecMonitor names no environment; beside one that is named, it is meant as an overlay.
        unnamed = by_environment.pop(None)
        next(iter(by_environment.values())).extend(unnamed)
    return [
        _panel(environment or "", lines, quantities, options)
        for environment, lines in by_environment.items()
        if any(len(line.curve) for line in lines)
    ]


def _panel(title: str, lines: list[Line], quantities: Quantities, options: PlotOptions) -> Panel:
    crowded = len(lines) > _MOST_LINES_WITH_RAW or any(line.pooled for line in lines)
    is_raw_already = options.window == 1 and not quantities.is_per_episode
    says_nothing = is_raw_already or quantities.y == "success"
    if options.raw is False or (options.raw is None and (crowded or says_nothing)):
        lines = [dataclasses.replace(line, raw=[]) for line in lines]
    x_label, x_unit = quantities.x_label, 1
    if quantities.x == "walltime":
        unit, x_unit = time_unit(max(line.curve.x[-1] for line in lines if len(line.curve)))
        x_label += f" ({unit})"
    return Panel(title, lines, x_label, x_unit)


def _points(x: np.ndarray, y: np.ndarray, quantities: Quantities) -> Points:
    shown = quantities.count_shown(x)
    x, y = x[:shown], y[:shown]
    if not (present := np.isfinite(y)).all():
        x, y = x[present], y[present]
    if len(y) and max(y.max(), -y.min()) > _LARGEST_DRAWN:
        y = y.clip(-_LARGEST_DRAWN, _LARGEST_DRAWN)
    return Points(x, y)


def _curve(points: Points, options: PlotOptions, restart: int = 0) -> Points:
    window = options.window or 1
    smoothed = smooth(points.y, window, options.smooth, restart)
    return thin_curve(one_for_each_x(points, smoothed, window))


def _run_curve(run: Run, quantities: Quantities, options: PlotOptions) -> tuple[Points, Points]:
    """A run's points, and its curve. A fork's curve is not smoothed with its parent's points."""
    x, y = quantities.values(run)
    points = _points(x, y, quantities)
    inherited = int(np.isfinite(y[: quantities.inherited(run)]).sum())
    return points, _curve(points, options, inherited) if points else points


def _is_cut(runs: Sequence[Run], first: int = 0) -> bool:
    """Whether eval.max_steps cut an episode in the runs' evaluations, from the `first` on."""
    return any(run.evaluations.capped[first:].any() for run in runs)


def _group_line(group: Group, quantities: Quantities, options: PlotOptions) -> Line:
    drawn = {run: _run_curve(run, quantities, options) for run in group.runs}
    found = {run: points for run, (points, _) in drawn.items() if points}
    if not found:
        remark = "no episodes" if quantities.is_per_episode else "not logged"
        return Line(group.label, Points(np.empty(0), np.empty(0)), remark=remark)
    at_points = quantities.source == "evaluations"
    curves = [
        pool([drawn[run][1] for run in shared], "none", at_points=at_points).mean
        if len(shared) > 1
        else drawn[shared[0]][1]
        for shared in independent(list(found))
    ]
    dots = max(100, _SCATTER_POINTS // len(group.runs))
    line = Line(
        label=group.label,
        curve=curves[0],
        raw=[thin_scatter(points, dots) for points in found.values()],
        runs=len(curves),
        all_runs=len(found),
        is_cut=(at_points or options.eval) and _is_cut(group.runs),
        evaluations=_evaluation_points(group.runs, quantities) if options.eval else None,
    )
    if len(curves) > 1:
        pooled = pool(curves, options.band or "none", at_points=at_points)
        return dataclasses.replace(line, curve=pooled.mean, pooled=pooled)
    if (
        (quantities.source, quantities.y) == ("evaluations", "eval")
        and options.band != "none"
        and options.window == 1
        and len(found) == 1
    ):
        ((run, points),) = found.items()
        low, high = run.evaluations.low[: len(points)], run.evaluations.high[: len(points)]
        band = Pooled(points, low, high, np.ones(len(points)))
        return dataclasses.replace(
            line, curve=points, pooled=band, band_label="95% interval over episodes"
        )
    return line


def _evaluation_points(runs: Sequence[Run], quantities: Quantities) -> Points:
    """At each step that was evaluated, the mean over the runs that were evaluated there."""
    found = defaultdict(list)
    for shared in independent(list(filter(quantities.has_x, runs))):
        own = defaultdict(list)
        for run in shared:
            steps, scores = run.evaluations.steps, run.evaluations.mean
            for step, *point in zip(steps, quantities.x_of_steps(run, steps), scores, strict=True):
                own[step].append(point)
        for step, points in own.items():
            found[step].append(np.mean(points, axis=0))
    x, y = np.array([np.mean(found[step], axis=0) for step in sorted(found)]).reshape(-1, 2).T
    shown = x <= (quantities.x_max or np.inf)
    return Points(x[shown], y[shown])


def _worker_lines(
    runs: Sequence[Run], quantities: Quantities, options: PlotOptions
) -> list[tuple[str | None, Line]]:
    if not quantities.is_per_episode:
        raise InputError(f"y={quantities.y} is logged for a whole run. Leave out by={options.by}.")
    word, part_of = ("rank", rank_of) if options.by == "rank" else ("env", worker_of)
    started = [run for run in runs if len(run.episodes)]
    return [
        (run.environment, dataclasses.replace(line, label=f"{prefix} {line.label}"))
        for run in started
        for prefix in [f"{run.name}: {word}" if len(started) > 1 else word]
        for line in _lines_of_parts(run, part_of, quantities, options)
    ]


def _lines_of_parts(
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
            shown = format_duration if quantities.x == "walltime" else short_number
            remark = f"silent after {shown(points.x[-1])}"
        with_scores = options.eval and name == names[0]
        yield Line(
            label=name,
            curve=_curve(
                points, options, int((its & np.isfinite(y))[: run.inherited_episodes].sum())
            ),
            is_cut=with_scores and _is_cut([run]),
            raw=[thin_scatter(points, max(100, _SCATTER_POINTS // len(names)))],
            evaluations=_evaluation_points([run], quantities) if with_scores else None,
            remark=remark,
            went_silent=silent,
        )


def _went_silent(x: np.ndarray, end: float) -> bool:
    """Whether the wait since a worker's last episode is far longer than any before it."""
    return bool(end - x[-1] > max(3 * np.diff(x, prepend=0).max(), 0.02 * end))
