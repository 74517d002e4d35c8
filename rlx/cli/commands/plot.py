"""rlx plot: learning curves from rlx's logs or anyone's, and traces."""

from rlx.analysis.options import PlotOptions
from rlx.analysis.text import printable
from rlx.cli.arguments import parse_filtered_arguments
from rlx.errors import InputError

USAGE = """
usage: rlx plot PATH... [key=value...]

Finds the logs under each PATH (a run, a day, a sweep, another tool's folder, a file), merges each
run's files, pools seeds and draws one panel per environment. It reads Monitor files, and SB3's
progress.csv, TensorBoard files and evaluations.npz. Of a trace, it draws one episode.
"""


def main(arguments: list[str]) -> int:
    """Draw the curves under the paths."""
    paths, options, filters = parse_filtered_arguments(PlotOptions, arguments, USAGE)
    if not paths:
        raise InputError("Name a folder, a log or a trace to plot: rlx plot outputs")
    # Imported late, so that --help and typos are answered at once.
    from rlx.analysis.plot.command import make_plots

    for update, plot in enumerate(make_plots(paths, options, filters, has_default_out=True)):
        for path in plot.files if update == 0 else []:
            print(f"Wrote {printable(path)}", flush=True)
    return 0
