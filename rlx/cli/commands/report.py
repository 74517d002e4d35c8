"""rlx report: configurations compared over seeds."""

import logging
import os
import sys

from rlx.analysis.options import ReportOptions
from rlx.analysis.text import printable
from rlx.cli.arguments import parse_filtered_arguments
from rlx.config.words import key_of
from rlx.errors import InputError

USAGE = """
usage: rlx report PATH... [key=value...]

Groups the runs under each PATH by the settings that differ, pools their seeds, and says which
configuration is better, how sure that is, and how soon it reaches target=. Of a search it shows
the trials by their tuned score, the progress, and which settings mattered.
"""

log = logging.getLogger(__name__)


def main(arguments: list[str]) -> int:
    """Compare the runs under the paths."""
    paths, options, filters = parse_filtered_arguments(ReportOptions, arguments, USAGE)
    if not paths:
        raise InputError("Name a sweep or some runs to compare: rlx report outputs")
    # Imported late, so that --help and typos are answered at once.
    from rlx.analysis.report.command import make_report

    report = make_report(paths, options, filters, score_is_given="score" in map(key_of, arguments))
    encoding = sys.stdout.encoding or "utf-8"
    print(str(report).encode(encoding, "replace").decode(encoding))
    if options.out:
        message = f"Wrote {printable(os.path.expanduser(options.out))}"
        if options.format == "text":
            print(f"\n{message}")
        else:
            # Programs read the other formats, so nothing may follow them on standard output.
            log.info("%s", message)
    return 0
