"""A report from start to end: read the logs, compare, print and write."""

import dataclasses
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

from rlx.analysis.data.loading import Run, load_runs
from rlx.analysis.options import PlotOptions, ReportOptions
from rlx.analysis.outputs import FIGURE_FORMATS, output_path, refuse_overwriting, writing
from rlx.analysis.report.comparison import Report, build_report
from rlx.analysis.report.latex import as_latex
from rlx.analysis.report.search import find_searches, summarise_search
from rlx.analysis.report.text import as_csv, as_json, as_markdown, as_text
from rlx.analysis.text import counted, printable
from rlx.errors import InputError
from rlx.runs.filters import Filter
from rlx.runs.sweep import find_sweeps, unstarted_jobs

_PRINTED = {
    "text": as_text,
    "json": as_json,
    "markdown": as_markdown,
    "latex": as_latex,
    "csv": as_csv,
}
_WRITTEN = {".json": as_json, ".md": as_markdown, ".tex": as_latex, ".csv": as_csv}

log = logging.getLogger(__name__)


def report(
    paths: Sequence[Path],
    options: ReportOptions,
    filters: Sequence[Filter] = (),
    *,
    has_score: bool = False,
) -> None:
    """Compare the runs under the paths, and print or write the result.

    Searches are ranked by what they tune, unless the user `has_score` in mind.
    """
    suffixes = [".html", *_WRITTEN, *FIGURE_FORMATS]
    out = None if options.out is None else output_path("out", options.out, suffixes)
    found = {} if filters or has_score else find_searches(paths)
    runs = load_runs(paths, options, filters, by_step=bool(found) or "eval" in options.score)
    _warn_of_unstarted_jobs(paths)
    searches = [summarise_search(sweep, search) for sweep, search in found.items()]
    is_searches_only = all(
        any(run.folder.path.is_relative_to(sweep.path) for sweep in found) for run in runs
    )
    if is_searches_only and any(rung.trials for each in searches for rung in each.rungs):
        by_success = all(each.is_success for each in searches)
        options = dataclasses.replace(options, score="eval_success" if by_success else "eval")
    findings = dataclasses.replace(build_report(runs, options), searches=searches)

    def shown(kind: str) -> Report:
        # A table of configurations would rank paused trials beside finished ones.
        is_brief = is_searches_only and options.target is None and options.by is None
        is_brief &= kind in ("text", "markdown", ".md", ".html")
        return dataclasses.replace(findings, environments=[]) if is_brief else findings

    if out:
        inputs = [file for run in runs for file in (*run.folder.files, run.folder.run.record)]
        inputs += [Path(options.reference).expanduser()] if options.reference else []
        refuse_overwriting("out", out, inputs)
        content = _content(shown(out.suffix.lower()), runs, options, out.suffix.lower())
        with writing(out) as file:
            file.write(content)
    encoding = sys.stdout.encoding or "utf-8"
    text = _PRINTED[options.format](shown(options.format))
    print(text.encode(encoding, "replace").decode(encoding))
    if out and options.format == "text":
        print(f"\nWrote {printable(out)}")
    elif out:
        # The other formats are read by programs, so nothing may follow them.
        log.info("Wrote %s", printable(out))


def _content(findings: Report, runs: Sequence[Run], options: ReportOptions, suffix: str) -> bytes:
    if suffix in _WRITTEN:
        return (_WRITTEN[suffix](findings) + "\n").encode(errors="backslashreplace")
    if suffix == ".html":
        from rlx.analysis.report.html import as_html

        return as_html(findings, runs, options).encode(errors="backslashreplace")
    if not findings.aggregate:
        raise InputError(
            f"out={options.out} is for the figures across environments, and no configuration here "
            "has scores in two. rlx plot draws each environment's curves."
        )
    from rlx.analysis.report.figures import render_aggregate

    size = PlotOptions(width=options.width, height=options.height)
    return render_aggregate(findings.aggregate, options.figure, size, suffix)


def _warn_of_unstarted_jobs(paths: Sequence[Path]) -> None:
    """They have no folder, so nothing else shows that they are missing."""
    for sweep in dict.fromkeys(sweep for path in paths for sweep in find_sweeps(path)):
        if jobs := list(unstarted_jobs(sweep)):
            missing = counted(len(jobs), "job")
            log.warning("%s: the report lacks %s not yet started", sweep.path, missing)
