"""A report from start to end: read the logs, compare, print and write."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from rlx.analysis.data.loading import load_runs
from rlx.analysis.options import ReportOptions
from rlx.analysis.outputs import output_path, refuse_overwriting, writing
from rlx.analysis.report.comparison import build_report
from rlx.analysis.report.text import as_json, as_markdown, as_text
from rlx.analysis.text import counted, printable
from rlx.runs.sweep import find_sweeps, unstarted_jobs

_PRINTED = {"text": as_text, "json": as_json, "markdown": as_markdown}
_WRITTEN = {".json": as_json, ".md": as_markdown}

log = logging.getLogger(__name__)


def report(paths: Sequence[Path], options: ReportOptions) -> None:
    """Compare the runs under the paths, and print or write the result."""
    out = None if options.out is None else output_path("out", options.out, [".html", *_WRITTEN])
    runs = load_runs(paths, options)
    _warn_of_unstarted_jobs(paths)
    findings = build_report(runs, options)
    if out:
        inputs = [file for run in runs for file in (*run.folder.files, run.folder.run.record)]
        refuse_overwriting("out", out, inputs)
        if out.suffix.lower() in _WRITTEN:
            content = _WRITTEN[out.suffix.lower()](findings) + "\n"
        else:
            from rlx.analysis.report.html import as_html

            content = as_html(findings, runs, options)
        with writing(out) as file:
            file.write(content.encode(errors="backslashreplace"))
    encoding = sys.stdout.encoding or "utf-8"
    print(_PRINTED[options.format](findings).encode(encoding, "replace").decode(encoding))
    if out and options.format == "text":
        print(f"\nWrote {printable(out)}")
    elif out:
        # JSON and Markdown are read by programs, so nothing may follow them.
        log.info("Wrote %s", printable(out))


def _warn_of_unstarted_jobs(paths: Sequence[Path]) -> None:
    """They have no folder, so nothing else shows that they are missing."""
    for sweep in dict.fromkeys(sweep for path in paths for sweep in find_sweeps(path)):
        if jobs := list(unstarted_jobs(sweep)):
            missing = counted(len(jobs), "job")
            log.warning("%s: the report lacks %s not yet started", sweep.path, missing)
