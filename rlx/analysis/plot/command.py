"""A plot from start to end: load the runs, once or as they grow, and write the outputs."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from rlx.analysis import loading
from rlx.analysis.labels import parse_labels, position_in, renaming
from rlx.analysis.loading import LoadedRun
from rlx.analysis.options import PlotOptions
from rlx.analysis.outputs import FIGURE_FORMATS, output_path, refuse_overwriting, writing
from rlx.analysis.plot.chart import Chart, build_chart
from rlx.analysis.text import printable
from rlx.config.settings import defaults
from rlx.errors import InputError
from rlx.runs.discovery import Filter, LogFolder, find_logs
from rlx.runs.folder import RunFolder
from rlx.runs.logs import event_files, read_evaluations
from rlx.runs.sweep import find_sweeps
from rlx.runs.trace import is_trace
from rlx.system.files import atomic_write

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DEFAULT_NAME = "plot.png"
_TRACE_KEYS = ("episode", "labels", "title", "width", "height", "dpi", "out")

log = logging.getLogger(__name__)


@dataclass
class Plot:
    """One state of a plot, and the files that were written for it.

    Imports take much of a plot's time, so each kind of output imports its own library.
    """

    draw: Callable[[], "Figure"]
    files: list[Path] = field(default_factory=list)

    @cached_property
    def figure(self) -> "Figure":
        """The Matplotlib figure. A plot in the terminal never draws it."""
        return self.draw()

    def save(self, out: Path, dpi: int) -> None:
        """Write the figure to a file."""
        from rlx.analysis.plot.figure import to_bytes

        image = to_bytes(lambda: self.figure, dpi, out.suffix)
        with writing(out) as file:
            file.write(image)
        self.files.append(out)


def make_plots(
    paths: Sequence[Path],
    options: PlotOptions,
    filters: Sequence[Filter] = (),
    *,
    has_default_out: bool = False,
) -> Iterator[Plot]:
    """Plot traces, or the runs under the paths: once, or with `follow` as their logs grow.

    With `has_default_out`, a figure is written even if the options name no output.
    """
    out = None if options.out is None else output_path("out", options.out, FIGURE_FORMATS)
    csv = None if options.csv is None else output_path("csv", options.csv)
    if any(map(_is_trace, paths)):
        _check_trace_arguments(paths, options, filters)
        plot = Plot(partial(_draw_traces, paths, options))
        if out or has_default_out:
            plot.save(out or Path(_DEFAULT_NAME), options.dpi)
        yield plot
        return
    if options.episode is not None:
        raise InputError("episode= is for a trace, which `rlx eval RUN trace=FILE.csv` writes.")
    if options.follow:
        updates = follow(paths, options, filters)
    else:
        updates = iter([loading.load_runs(paths, options, filters, by_step=options.y != "reward")])
    for runs in updates:
        if out is None and has_default_out and not options.terminal:
            out = _default_out(paths, runs)
        yield _plot_runs(runs, options, out, csv)


def save_run_curve(run: RunFolder) -> bool:
    """Draw the curve that a run keeps in its folder. Return False if no episode has ended yet."""
    from rlx.analysis.plot.figure import render

    runs = loading.read_runs(find_logs([run.path]))
    if not any(loaded.episodes for loaded in runs):
        return False
    options = PlotOptions(eval=bool(read_evaluations(run)))
    image = render(build_chart(runs, options), options, run.curve.suffix)
    with atomic_write(run.curve) as file:
        file.write_bytes(image)
    return True


def _plot_runs(
    runs: Sequence[LoadedRun], options: PlotOptions, out: Path | None, csv: Path | None
) -> Plot:
    """Print the chart and write the files, as asked."""
    chart = build_chart(runs, options)
    if csv:
        refuse_overwriting("csv", csv, [file for run in runs for file in run.folder.all_files])
    plot = Plot(partial(_draw_chart, chart, options))
    if options.terminal:
        from rlx.analysis.plot.terminal import print_chart

        print_chart(chart, clear=options.follow)
    if out:
        plot.save(out, options.dpi)
    if csv:
        from rlx.analysis.dataframes import write_csv

        with writing(csv) as file:
            write_csv(runs, options, file)
        plot.files.append(csv)
    return plot


def _draw_chart(chart: Chart, options: PlotOptions) -> "Figure":
    from rlx.analysis.plot.figure import draw

    return draw(chart, options)


def _is_trace(path: Path) -> bool:
    # The loader of logs reports a file that cannot be read.
    return os.access(path, os.R_OK) and is_trace(path)


def _check_trace_arguments(
    paths: Sequence[Path], options: PlotOptions, filters: Sequence[Filter]
) -> None:
    if other := next((path for path in paths if not _is_trace(path)), None):
        raise InputError(f"{other} is not a trace. Plot traces and logs in separate commands.")
    changed = [
        key for key, value in defaults(PlotOptions).items() if getattr(options, key) != value
    ]
    for key in *changed, *(wanted.key for wanted in filters):
        if key not in _TRACE_KEYS:
            raise InputError(
                f"{key}= does not apply to traces. Their keys are {', '.join(_TRACE_KEYS)}."
            )


def _draw_traces(paths: Sequence[Path], options: PlotOptions) -> "Figure":
    from rlx.analysis.plot.figure import styled
    from rlx.analysis.plot.trace import draw_traces

    labels = None if options.labels is None else parse_labels(options.labels)
    if isinstance(labels, dict):
        names = renaming([path.stem for path in paths], labels)
        paths = sorted(paths, key=lambda path: position_in(list(names), path.stem))
        labels = [names.get(path.stem, path.stem) for path in paths]
    figure = draw_traces(paths, labels, options.episode or 0)
    figure.set_size_inches(
        options.width or figure.get_figwidth(), options.height or figure.get_figheight()
    )
    if options.title:
        with styled():
            figure.suptitle(printable(options.title))
        figure.legends[0].set_loc("outside lower center")  # The title has taken its place.
    return figure


def _default_out(paths: Sequence[Path], runs: Sequence[LoadedRun]) -> Path:
    """Put the figure beside rlx's own runs, but never into another tool's folders."""
    folder = paths[0]
    holds_rlx_runs = len(paths) == 1 and folder.is_dir() and any(run.record for run in runs)
    if holds_rlx_runs and os.access(folder, os.W_OK):
        return folder / _DEFAULT_NAME
    return Path(_DEFAULT_NAME)


def follow(
    paths: Sequence[Path], options: PlotOptions, filters: Sequence[Filter] = ()
) -> Iterator[list[LoadedRun]]:
    """Yield the runs whenever their logs change, until none of them is training.

    Other tools do not record when they finish, so their logs are followed until Ctrl-C.
    """
    last_sizes = None
    reported: set[str] = set()
    is_waiting = has_yielded = False
    while True:
        # Checked before the logs are read, so that the last picture has the last episode.
        is_over = _training_is_over(paths, find_logs(paths, filters))
        folders = find_logs(paths, filters)
        if (sizes := _file_sizes(folders)) != last_sizes or (is_over and is_waiting):
            last_sizes = sizes
            runs = loading.read_runs(folders, options)
            loading.report_problems(runs, options.strict, reported)
            reported.update(problem for run in runs for problem in run.problems)
            if is_over or any(map(loading.has_returns, runs)):
                loading.require_data(runs, paths, by_step=options.y != "reward")
                if not has_yielded:
                    loading.report_assumptions(runs)
                is_waiting, has_yielded = False, True
                yield [run for run in runs if run.has_logs]
            elif not is_waiting:
                log.info("Waiting for the first episode. Ctrl-C stops.")
                is_waiting = True
        if is_over:
            return
        time.sleep(options.interval)


def _training_is_over(paths: Sequence[Path], folders: Sequence[LogFolder]) -> bool:
    if not folders or not all(folder.record for folder in folders):
        return False
    if any(folder.run.is_starting() or folder.run.is_live() for folder in folders):
        return False
    # Between two jobs of a sweep, no run is live but the sweep is.
    return not any(sweep.is_live() for path in paths for sweep in find_sweeps(path))


def _file_sizes(folders: Sequence[LogFolder]) -> dict[Path, int]:
    sizes = {}
    for folder in folders:
        for file in (*folder.all_files, folder.run.evaluations, *event_files(folder.run)):
            with contextlib.suppress(OSError):
                sizes[file] = file.stat().st_size
    return sizes
