"""rlx report: configurations compared over seeds."""

from rlx.analysis.options import ReportOptions
from rlx.cli.arguments import parse_filtered_arguments
from rlx.config.words import key_of
from rlx.errors import InputError

USAGE = """
usage: rlx report PATH... [key=value...]

Groups the runs under each PATH by the settings that differ, pools their seeds, and says which
configuration is better, how sure that is, and how soon it reaches target=. Of a search it shows
the trials by their tuned score, the progress, and which settings mattered.
"""


def main(arguments: list[str]) -> int:
    """Compare the runs under the paths."""
    paths, options, filters = parse_filtered_arguments(ReportOptions, arguments, USAGE)
    if not paths:
        raise InputError("Name a sweep or some runs to compare: rlx report outputs")
    # Imported late, so that --help and typos are answered at once.
    from rlx.analysis.report.command import report

    report(paths, options, filters, score_is_given="score" in map(key_of, arguments))
    return 0
