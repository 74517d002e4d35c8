"""rlx plot: curves from Monitor logs, rlx's or anyone's."""

from rlx.analysis.options import PlotOptions
from rlx.analysis.text import printable
from rlx.cli.arguments import parse_filtered_arguments
from rlx.errors import InputError

USAGE = """
usage: rlx plot PATH... [key=value...]

Finds the Monitor logs under each PATH (a run, a day, a sweep, another tool's folder, a file),
merges each run's files, pools seeds and draws one panel per environment.
"""


def main(arguments: list[str]) -> int:
    """Draw the curves under the paths."""
    paths, options, filters = parse_filtered_arguments(PlotOptions, arguments, USAGE)
    if not paths:
        raise InputError("Name a folder or a Monitor file to plot: rlx plot outputs")
    # Imported late, so that --help and typos are answered at once.
    from rlx.analysis.plot.command import make_plots

    for update, plot in enumerate(make_plots(paths, options, filters, has_default_out=True)):
        for path in plot.files if update == 0 else []:
            print(f"Wrote {printable(path)}", flush=True)
    return 0
