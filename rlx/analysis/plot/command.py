"""A plot from start to end: read the logs, then write the figure, the table or the terminal."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlx.analysis.data.loading import Run, load_runs
from rlx.analysis.options import PlotOptions
from rlx.analysis.outputs import FIGURE_FORMATS, output_path, refuse_overwriting, writing
from rlx.analysis.plot.chart import build_chart
from rlx.analysis.plot.content import Chart
from rlx.analysis.plot.follow import follow
from rlx.analysis.text import printable
from rlx.runs.filters import Filter

_DEFAULT_NAME = "plot.png"


def plot(paths: Sequence[Path], options: PlotOptions, filters: Sequence[Filter] = ()) -> None:
    """Draw the runs under the paths, to a file or to the terminal."""
    out = None if options.out is None else output_path("out", options.out, FIGURE_FORMATS)
    csv = None if options.csv is None else output_path("csv", options.csv)
    asked, by_step = (paths, options, filters), options.y != "reward"
    updates = follow(*asked, by_step) if options.follow else [load_runs(*asked, by_step=by_step)]
    for number, runs in enumerate(updates):
        if out is None and not options.terminal:
            out = _default_out(paths, runs)
        for written in _show(runs, options, out, csv):
            if number == 0:
                print(f"Wrote {printable(written)}", flush=True)


def _show(
    runs: Sequence[Run], options: PlotOptions, out: Path | None, csv: Path | None
) -> Iterator[Path]:
    # Each output imports its own library, which is much of the time of a plot.
    chart = build_chart(runs, options)
    if csv:
        refuse_overwriting("csv", csv, [file for run in runs for file in run.folder.files])
    if options.terminal:
        _print_chart(chart, clear=options.follow)
    if out:
        from rlx.analysis.plot.figure import render

        image = render(chart, options, out.suffix)
        with writing(out) as file:
            file.write(image)
        yield out
    if csv:
        from rlx.analysis.data.table import write_csv

        with writing(csv) as file:
            write_csv(runs, options, file)
        yield csv


def _default_out(paths: Sequence[Path], runs: Sequence[Run]) -> Path:
    """Beside rlx's own runs, but never into another tool's folders."""
    folder = paths[0]
    is_ours = len(paths) == 1 and folder.is_dir() and any(run.folder.record for run in runs)
    return folder / _DEFAULT_NAME if is_ours and os.access(folder, os.W_OK) else Path(_DEFAULT_NAME)


def _print_chart(chart: Chart, clear: bool) -> None:
    from rlx.analysis.plot.terminal import render_text

    on_terminal = sys.stdout.isatty()
    columns, rows = shutil.get_terminal_size()
    colour = on_terminal and not os.environ.get("NO_COLOR")
    unicode = "utf" in (sys.stdout.encoding or "").lower()
    text = render_text(chart, columns, rows, colour=colour, unicode=unicode)
    print(("\x1b[H\x1b[2J" if clear and on_terminal else "") + text, flush=True)
