"""What a plot shows: its panels, lines and legend, built from runs but not yet drawn."""

import functools
import logging
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from natsort import natsorted

from rlx.analysis.baselines import find_baselines
from rlx.analysis.curves import Points, Pooled, pool, pool_values, smoothed_curve, thin_scatter
from rlx.analysis.grouping import (
    Group,
    differing_settings,
    group_runs,
    partition,
    setting_keys,
    setting_text,
)
from rlx.analysis.labels import apply_labels, label_order, position_in
from rlx.analysis.loading import LoadedRun, by_lineage, has_returns
from rlx.analysis.options import WINDOW, X_AXES, PlotOptions
from rlx.analysis.quantities import Quantities, Source, choose_quantities
from rlx.analysis.text import (
    CUT,
    format_duration,
    printable,
    rounded_numbers,
    short_number,
    time_unit,
)
from rlx.errors import InputError, suggest
from rlx.runs.discovery import rank_of, resolve_key, worker_of
from rlx.runs.record import RunState

# Okabe and Ito's colour-blind-safe palette, with Paul Tol's wine in place of its faint yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#000000")

_RAW_POINTS, _MIN_RAW_POINTS = 5000, 100  # for a whole line, and for each run or worker
_MAX_LINES_WITH_RAW = 4
_MAX_COLUMNS = 6
_MAX_DRAWN_VALUE = 1e100  # beyond this, variances and axis limits overflow
_LOG_SCALE_SPAN = 20.0  # a setting whose values span this factor gets a logarithmic axis
_BANDS = {"ci": "95% confidence interval", "std": "standard deviation", "range": "range of runs"}
_RUNNING_MEAN = "running mean as logged"
_SMOOTHINGS = {"mean": "mean", "median": "median", "exponential": "exp. mean"}

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Line:
    """One labelled curve, with its unsmoothed points and its band."""

    label: str
    curve: Points
    raw: list[Points] = field(default_factory=list)
    runs: int = 1  # independent runs: those that share a history count as one
    all_runs: int = 1
    pooled: Pooled | None = None
    evaluations: Points | None = None
    remark: str = ""  # shown in the legend
    is_cut: bool = False  # True if it shows evaluations in which eval.max_steps cut episodes
    went_silent: bool = False  # True for a worker whose episodes stopped before the run did
    band_label: str = ""  # replaces the chart's band label
    is_running_mean: bool = False  # True if it shows SB3's logged means in place of episodes


@dataclass(frozen=True)
class Panel:
    """The lines of one environment and one quantity."""

    title: str
    lines: list[Line]
    x_label: str
    y_label: str = ""
    x_unit: int = 1  # x is drawn divided by this, such as 60 for an axis in minutes
    x_scale: Literal["count", "linear", "log"] = "count"  # "count" is linear, and starts at 0
    x_names: Sequence[str] = ()  # the names of categories, which lie at x = 0, 1, 2...
    baselines: Mapping[str, float] = field(default_factory=dict)  # levels, by legend text


@dataclass(frozen=True)
class LegendEntry:
    """The text and style of one label."""

    text: str
    colour: str
    cycle: int  # how many times all the colours had been used before this entry


@dataclass(frozen=True)
class Chart:
    """Everything that a plot shows."""

    title: str
    band_label: str
    panels: list[Panel]
    columns: int | None = None  # None lets the figure choose
    order: Sequence[str] = ()  # the labels that come first in the legend

    def legend(self) -> dict[str, LegendEntry]:
        """Return an entry for each label. A label has the same style in all panels."""
        all_lines = [line for panel in self.panels for line in panel.lines]
        all_lines.sort(key=lambda line: position_in(self.order, line.label))
        entries = {}
        for index, (label, lines) in enumerate(partition(all_lines, lambda x: x.label).items()):
            cycle, colour = divmod(index, len(COLOURS))
            entries[label] = LegendEntry(_legend_text(lines), COLOURS[colour], cycle)
        return entries

    def baseline_texts(self) -> list[str]:
        """Return the legend's text for each baseline. Its place here chooses its style."""
        return list(dict.fromkeys(text for panel in self.panels for text in panel.baselines))


def _legend_text(lines: list[Line]) -> str:
    counts = [line.runs for line in lines if len(line.curve)] or [0]
    remarks = [lines[0].remark] if all(line.remark for line in lines) else []
    if any(line.all_runs > line.runs for line in lines):
        remarks.append(f"{max(line.all_runs for line in lines)} runs, {_span(counts)} independent")
    elif max(counts) > 1:
        remarks.append(f"{_span(counts)} runs")
    if any(line.is_running_mean for line in lines):
        remarks.append(_RUNNING_MEAN)
    if any(line.is_cut for line in lines):
        remarks.append(CUT)
    return f"{lines[0].label} ({', '.join(remarks)})" if remarks else lines[0].label


def _span(counts: Sequence[int]) -> str:
    return str(counts[0]) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"


def build_chart(runs: Sequence[LoadedRun], options: PlotOptions) -> Chart:
    """Build the chart that the options ask for, with a panel for each quantity and environment."""
    if options.by == "env" and sum(len(run.episodes) > 0 for run in runs) == 1:
        options = replace(options, by="file")
    if options.x is not None and options.x not in X_AXES:
        return _sensitivity_chart(runs, _swept_key(options.x, runs), options)
    if options.by in ("rank", "file"):
        if options.labels is not None:
            raise InputError("labels= names groups of runs, not ranks or files. Leave out by=.")
        return _assemble(runs, options, functools.partial(_worker_panels, runs))
    return chart_of_groups(apply_labels(group_runs(runs, options.by), options.labels), options)


def chart_of_groups(groups: Sequence[Group], options: PlotOptions) -> Chart:
    """Build a chart of learning curves, with one line for each group."""
    if options.band is None:
        sizes = [
            len(by_lineage([run for run in group.runs if has_returns(run)])) for group in groups
        ]
        if not any(sizes):
            sizes = [len(by_lineage(group.runs)) for group in groups]
        # The confidence interval of two runs is 13 times their range, and would fill the panel.
        options = replace(options, band="range" if 2 in sizes else "ci")
    runs = [run for group in groups for run in group.runs]
    return _assemble(runs, options, functools.partial(_group_panels, groups))


def _assemble(
    runs: Sequence[LoadedRun],
    options: PlotOptions,
    make_panels: Callable[[Quantities, PlotOptions], list[Panel]],
) -> Chart:
    """Call `make_panels` for each quantity in `options.y`, and add the labels and titles."""
    chosen = choose_quantities(runs, options)
    if options.eval and not any(quantities.y == "reward" for quantities in chosen):
        raise InputError("eval=true overlays scores, so it needs y=reward.")
    rows = []
    for quantities in chosen:
        window = options.window or (WINDOW if quantities.is_per_episode else 1)
        overlay = options.eval and quantities.y == "reward"
        row_options = replace(options, window=window, eval=overlay)
        if not (row := make_panels(quantities, row_options)):
            raise InputError(_why_nothing_to_draw(quantities))
        rows.append([_with_axis_labels(panel, quantities, row_options) for panel in row])

    panels, title = [panel for row in rows for panel in row], printable(options.title or "")
    if options.eval and not any(line.evaluations for panel in panels for line in panel.lines):
        log.warning("eval=true: these runs have no evaluation scores to overlay")
    if len(panels) == 1 and options.title is not None:
        title, panels = "", [replace(panels[0], title=title)]
    # Where possible, each quantity gets a row and each environment a column.
    width = len(rows[0])
    is_grid = len(rows) > 1 and all(len(row) == width for row in rows) and 1 < width <= _MAX_COLUMNS
    band_label = _BANDS.get(options.band or "", "")
    return Chart(title, band_label, panels, width if is_grid else None, label_order(options.labels))


def _why_nothing_to_draw(quantities: Quantities) -> str:
    if quantities.x_max is None:
        return (
            f"No run has a value of y={quantities.y} since its settings last changed. "
            "Let the runs train for longer."
        )
    lack = "No episode ends" if quantities.is_per_episode else f"y={quantities.y} has no value"
    return f"{lack} by x_max={quantities.x_max:g} {quantities.x}. Raise it."


def _with_axis_labels(panel: Panel, quantities: Quantities, options: PlotOptions) -> Panel:
    y_label = quantities.y_label
    if all(line.is_running_mean for line in panel.lines if len(line.curve)):
        y_label += f", {_RUNNING_MEAN}"
    elif options.window != 1:
        y_label += f", {_SMOOTHINGS[options.smooth]} of {options.window:,}"
    return replace(
        panel,
        x_label=panel.x_label if options.xlabel is None else printable(options.xlabel),
        y_label=y_label if options.ylabel is None else printable(options.ylabel),
    )


def _curve_panels(
    lines: dict[str | None, list[Line]], quantities: Quantities, options: PlotOptions
) -> list[Panel]:
    """Make a panel of learning curves from the lines of each environment."""
    if len(lines) == 2 and None in lines:
        # VecMonitor's logs name no environment. Beside one that is named, they are an overlay.
        unnamed = lines.pop(None)
        next(iter(lines.values())).extend(unnamed)
    panels = []
    for environment, panel_lines in lines.items():
        if not (ends := [line.curve.x[-1] for line in panel_lines if len(line.curve)]):
            continue
        if not _shows_raw_points(panel_lines, quantities, options):
            panel_lines = [replace(line, raw=[]) for line in panel_lines]
        x_label, x_unit = quantities.x_label, 1
        if quantities.x == "walltime":
            unit, x_unit = time_unit(max(ends))
            x_label += f" ({unit})"
        panels.append(Panel(environment or "", panel_lines, x_label, x_unit=x_unit))
    return panels


def _shows_raw_points(lines: list[Line], quantities: Quantities, options: PlotOptions) -> bool:
    if options.raw is not None:
        return options.raw
    is_crowded = len(lines) > _MAX_LINES_WITH_RAW or any(line.pooled for line in lines)
    curve_is_raw = options.window == 1 and not quantities.is_per_episode
    return not (is_crowded or curve_is_raw or quantities.y == "success")


def _points_and_curve(
    x: np.ndarray, y: np.ndarray, inherited: int, quantities: Quantities, options: PlotOptions
) -> tuple[Points, Points]:
    """Return the points that can be drawn, and their smoothed curve.

    The first `inherited` values, such as those of a fork's parent, are smoothed apart.
    """
    restart = int(np.isfinite(y[:inherited]).sum())
    shown = quantities.count_shown(x)
    x, y = x[:shown], y[:shown]
    # A run can have millions of episodes, so the arrays are copied only when they have to change.
    if not (is_finite := np.isfinite(y)).all():
        x, y = x[is_finite], y[is_finite]
    if len(y) and max(y.max(), -y.min()) > _MAX_DRAWN_VALUE:
        y = y.clip(-_MAX_DRAWN_VALUE, _MAX_DRAWN_VALUE)
    points = Points(x, y)
    return points, smoothed_curve(points, options.window or 1, options.smooth, restart)


def _group_panels(
    groups: Sequence[Group], quantities: Quantities, options: PlotOptions
) -> list[Panel]:
    lines = defaultdict(list)
    for group in groups:
        if any(_is_listed(run, quantities) for run in group.runs):
            lines[group.environment].append(_group_line(group, quantities, options))
    panels = _curve_panels(lines, quantities, options)
    if quantities.y not in ("reward", "eval"):
        return panels
    by_title = partition(groups, lambda group: group.environment or "")
    return [replace(panel, baselines=_baseline_levels(by_title[panel.title])) for panel in panels]


def _baseline_levels(groups: Sequence[Group]) -> dict[str, float]:
    """Return the mean return of each baseline on the runs' evaluation episodes."""
    levels = {}
    for baseline in find_baselines(groups):
        if means := baseline.means("eval"):
            text = baseline.label
            if any(played.kwargs for played in baseline.comparisons("eval").values()):
                text += ", on eval.kwargs"
            if any(returns.capped for returns in baseline.returns("eval").values()):
                text += f", {CUT}"
            levels[text] = statistics.fmean(means)
    return levels


def _is_listed(run: LoadedRun, quantities: Quantities) -> bool:
    """Return True if the legend should name a run, even with no curve for it."""
    has_log = run.episodes or run.state or run.has_running_means or not run.episodes.sources
    return bool(has_log or len(quantities.values(run)[0]))


def _run_curve(
    run: LoadedRun, quantities: Quantities, options: PlotOptions
) -> tuple[Points, Points]:
    """Return the points of a run that can be drawn, and their smoothed curve."""
    if quantities.is_running_mean(run):
        options = replace(options, window=1)
    x, y = quantities.values(run)
    return _points_and_curve(x, y, quantities.count_inherited(run), quantities, options)


def _group_line(group: Group, quantities: Quantities, options: PlotOptions) -> Line:
    """Return the mean curve of a group. Runs that share a history are averaged first."""
    if quantities.y == "reward" and all(run.has_only_evaluations for run in group.runs):
        evaluations = replace(quantities, y="eval", source=Source.EVALUATIONS)
        line = _group_line(group, evaluations, replace(options, window=1))
        return replace(line, raw=[], remark=line.remark or "evaluations")
    points, curves = {}, {}
    for run in group.runs:
        raw, curve = _run_curve(run, quantities, options)
        if raw:
            points[run], curves[run] = raw, curve
    if not points:
        has_monitor = any(run.episodes.sources or run.record for run in group.runs)
        remark = "no episodes" if quantities.is_per_episode and has_monitor else "not logged"
        return Line(group.label, Points(np.empty(0), np.empty(0)), remark=remark)

    is_evaluation = quantities.source is Source.EVALUATIONS
    samples = [
        pool([curves[run] for run in sample], "none", at_points=is_evaluation).mean
        if len(sample) > 1
        else curves[sample[0]]
        for sample in by_lineage(list(curves))
    ]
    pooled, band_label = None, ""
    is_raw_score = is_evaluation and quantities.y == "eval" and options.window == 1
    if len(samples) > 1:
        pooled = pool(samples, options.band or "none", at_points=is_evaluation)
    elif len(points) == 1 and is_raw_score and options.band != "none" and group.runs[0].record:
        ((run, scores),) = points.items()
        low, high = run.evaluations.low[: len(scores)], run.evaluations.high[: len(scores)]
        pooled = Pooled(scores, low, high, runs=np.ones(len(scores)))
        band_label = "95% interval over episodes"
    if pooled:
        reached = [raw.y for raw in points.values()]
        if quantities.y == "eval":  # The returns of an evaluation's single episodes are not kept.
            reached += [run.episodes.reward for run in points]
        pooled = pooled.within(reached)
    raw_limit = max(_MIN_RAW_POINTS, _RAW_POINTS // len(group.runs))
    episodes = [raw for run, raw in points.items() if not quantities.is_running_mean(run)]
    return Line(
        label=group.label,
        curve=pooled.mean if pooled else samples[0],
        raw=[thin_scatter(raw, raw_limit) for raw in episodes],
        runs=len(samples),
        all_runs=len(points),
        pooled=pooled,
        evaluations=_evaluation_points(group.runs, quantities) if options.eval else None,
        is_cut=(is_evaluation or options.eval) and any(map(_has_cut_episodes, group.runs)),
        band_label=band_label,
        is_running_mean=len(episodes) < len(points),
    )


def _has_cut_episodes(run: LoadedRun) -> bool:
    return bool(run.evaluations.capped.any())


def _evaluation_points(runs: Sequence[LoadedRun], quantities: Quantities) -> Points:
    """Return a point for each evaluated step: the mean over the independent runs that have one."""
    sample_means = defaultdict(list)
    for sample in by_lineage(list(filter(quantities.has_x, runs))):
        by_step = defaultdict(list)
        for run in sample:
            steps, scores = run.evaluations.steps, run.evaluations.mean
            for step, *point in zip(steps, quantities.x_of_steps(run, steps), scores, strict=True):
                by_step[step].append(point)
        for step, points in by_step.items():
            sample_means[step].append(np.mean(points, axis=0))
    means = [np.mean(sample_means[step], axis=0) for step in sorted(sample_means)]
    x, y = np.array(means).reshape(-1, 2).T
    shown = x <= (quantities.x_max or np.inf)
    return Points(x[shown], y[shown])


def _worker_panels(
    runs: Sequence[LoadedRun], quantities: Quantities, options: PlotOptions
) -> list[Panel]:
    """Make panels with a line for each rank (`by=rank`) or each Monitor file (`by=file`)."""
    if not quantities.is_per_episode:
        raise InputError(f"y={quantities.y} is logged for a whole run. Leave out by={options.by}.")
    started = [run for run in runs if run.episodes]
    if not started:
        raise InputError(f"by={options.by} needs the episodes in Monitor files. Leave it out.")
    kind = "rank" if options.by == "rank" else "env"
    lines: dict[str | None, list[Line]] = defaultdict(list)
    for run in started:
        prefix = f"{run.name}: {kind}" if len(started) > 1 else kind
        lines[run.environment] += _worker_lines(run, prefix, quantities, options)
    return _curve_panels(lines, quantities, options)


def _worker_lines(
    run: LoadedRun, prefix: str, quantities: Quantities, options: PlotOptions
) -> Iterator[Line]:
    worker_of_file = list(map(rank_of if options.by == "rank" else worker_of, run.episodes.sources))
    workers = set(worker_of_file)
    if options.by == "rank":
        # A rank that never started has no file, but the settings count it.
        ranks = run.settings.get("hardware.ranks", 0) * run.settings.get("hardware.nodes", 1)
        workers.update(map(str, range(ranks)))
    x, y = quantities.values(run)
    end = min(x[-1], quantities.x_max or np.inf)
    format_x = format_duration if quantities.x == "walltime" else short_number
    for index, worker in enumerate(natsorted(sorted(workers))):
        mask = (np.array(worker_of_file) == worker)[run.episodes.source]
        inherited = int(mask[: run.inherited_episodes].sum())
        points, curve = _points_and_curve(x[mask], y[mask], inherited, quantities, options)
        went_silent = bool(points) and _went_silent(points.x, end)
        remark = "" if points else "no episodes"
        shows_evaluations = options.eval and index == 0
        yield Line(
            label=f"{prefix} {worker}",
            curve=curve,
            raw=[thin_scatter(points, max(_MIN_RAW_POINTS, _RAW_POINTS // len(workers)))],
            evaluations=_evaluation_points([run], quantities) if shows_evaluations else None,
            remark=f"silent after {format_x(points.x[-1])}" if went_silent else remark,
            is_cut=shows_evaluations and _has_cut_episodes(run),
            went_silent=went_silent,
        )


def _went_silent(x: np.ndarray, end: float) -> bool:
    """Return True if the wait since a worker's last episode is far longer than any before it."""
    return bool(end - x[-1] > max(3 * np.diff(x, prepend=0).max(), 0.02 * end))


def _swept_key(word: str, runs: Sequence[LoadedRun]) -> str:
    """Return the key of the setting that `x=` names."""
    try:
        return resolve_key(word, setting_keys(runs))[0]
    except InputError:
        choices = [*X_AXES, *differing_settings(runs)]
        hint = suggest(word, choices) or f" Choose from {', '.join(choices)}."
        raise InputError(f"x={word} is no axis, and no setting of these runs.{hint}") from None


def _sensitivity_chart(runs: Sequence[LoadedRun], key: str, options: PlotOptions) -> Chart:
    """Build a chart of each run's final value against one of its settings."""
    if count := sum(run.state not in (None, RunState.FINISHED) for run in runs):
        log.warning("%s of these runs had not finished. state=finished leaves them out.", count)
    options = replace(options, band=options.band or "range")
    return _assemble(runs, options, functools.partial(_sensitivity_panels, runs, key))


def _sensitivity_panels(
    runs: Sequence[LoadedRun], key: str, quantities: Quantities, options: PlotOptions
) -> list[Panel]:
    finals = {}
    for run in runs:
        (x, y), inherited = quantities.values(run), quantities.count_inherited(run)
        _, curve = _points_and_curve(x, y, inherited, quantities, options)
        if curve and inherited < len(x):
            finals[run] = float(curve.y[-1])
    if not finals:
        return []
    runs = [run for run in finals if key in run.settings]
    if not runs:
        raise InputError(f"No run that has {key} has a value of y yet. Wait, or choose another y=.")
    positions, template = _setting_axis(runs, key)
    groups = group_runs(runs, options.by, ignored_key=key)
    if not options.by and all(len({positions[run] for run in g.runs}) == 1 for g in groups):
        # In a search all settings change at once, so no two runs would share a line.
        groups = group_runs(runs, "algo")
    lines = defaultdict(list)
    for group in apply_labels(groups, options.labels):
        line = _sensitivity_line(group, positions, finals, options)
        if quantities.source is Source.EVALUATIONS:
            line = replace(line, is_cut=any(run.evaluations.capped[-1] for run in group.runs))
        lines[group.environment].append(line)
    return [replace(template, title=name or "", lines=lines[name]) for name in lines]


def _setting_axis(runs: Sequence[LoadedRun], key: str) -> tuple[dict[LoadedRun, float], Panel]:
    """Return each run's position on the axis of a setting, and an empty panel with that axis."""
    panel = Panel("", [], printable(key), x_scale="linear")
    values = {run: run.settings[key] for run in runs}
    if all(type(value) in (int, float) and np.isfinite(value) for value in values.values()):
        low, high = min(values.values()), max(values.values())
        is_wide = low > 0 and high / low >= _LOG_SCALE_SPAN
        return values, replace(panel, x_scale="log") if is_wide else panel
    names = _sorted_categories({setting_text(run, key) for run in runs})
    positions = {run: float(names.index(setting_text(run, key))) for run in runs}
    return positions, replace(panel, x_names=list(rounded_numbers(names).values()))


def _sorted_categories(names: set[str]) -> list[str]:
    """Sort values in natural order, and schedules by their number: lin_1e-4 before lin_0.001."""

    def split_schedule(name: str) -> tuple[str, float]:
        shape, _, number = name.rpartition("_")
        try:
            return shape, float(number)
        except ValueError:
            return name, 0.0

    return natsorted(sorted(names), key=split_schedule)


def _sensitivity_line(
    group: Group,
    positions: Mapping[LoadedRun, float],
    finals: Mapping[LoadedRun, float],
    options: PlotOptions,
) -> Line:
    """Return a dot for each run, and a line through the means at each value of the setting."""
    x, y = np.array([(positions[run], finals[run]) for run in group.runs], float).T
    grid = np.unique(x)
    samples = [
        np.where(grid == position, np.mean([finals[run] for run in sample]), np.nan)
        for position in grid
        for sample in by_lineage([run for run in group.runs if positions[run] == position])
    ]
    pooled = pool_values(grid, np.array(samples), options.band or "none").within([y])
    counts = pooled.runs.tolist()
    remark = f"{_span(counts)} runs a point" if max(counts) > 1 else ""
    if len(samples) < len(group.runs):
        remark = f"{len(group.runs)} runs, {_span(counts)} independent a point"
    raw = [] if options.raw is False else [Points(x, y)]
    return Line(group.label, pooled.mean, raw, pooled=pooled, remark=remark)
