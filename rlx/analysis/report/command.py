"""A report from start to end: load the runs, compare them, and write the result."""

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from rlx.analysis.loading import LoadedRun, load_runs
from rlx.analysis.options import PlotOptions, ReportOptions
from rlx.analysis.outputs import FIGURE_FORMATS, output_path, refuse_overwriting, writing
from rlx.analysis.report import formats
from rlx.analysis.report.comparison import Report, build_report
from rlx.analysis.report.search import find_searches, summarise_search
from rlx.analysis.text import counted, strict_json
from rlx.errors import InputError
from rlx.runs.discovery import Filter
from rlx.runs.sweep import find_sweeps, unstarted_jobs

if TYPE_CHECKING:
    import pandas as pd

_FORMATTERS: dict[str, Callable[[Report], str]] = {
    "text": formats.as_text,
    "markdown": formats.as_markdown,
    "latex": formats.as_latex,
    "csv": formats.as_csv,
    "json": strict_json,
}
_FORMAT_OF_SUFFIX = {
    ".html": "html",
    ".json": "json",
    ".md": "markdown",
    ".tex": "latex",
    ".csv": "csv",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Findings:
    """A report, with what it takes to render it in any format. `rlx.report` returns one."""

    report: Report
    runs: list[LoadedRun]
    options: ReportOptions
    only_searches: bool  # True if every run belongs to one of the report's searches

    @property
    def table(self) -> "pd.DataFrame":
        """The rows of `format=csv`: one for each configuration, and each baseline of it."""
        import pandas as pd

        return pd.DataFrame(formats.as_rows(self.report))

    def render(self, format: str) -> str:
        """Return the report as text, markdown, html, latex, csv or json."""
        if format == "html":
            from rlx.analysis.report.html import as_html  # It imports Matplotlib.

            return as_html(self._for_readers(), self.runs, self.options)
        if format not in _FORMATTERS:
            raise InputError(f"Unknown format {format}. Use html, {', '.join(_FORMATTERS)}.")
        is_for_readers = format in ("text", "markdown")
        return _FORMATTERS[format](self._for_readers() if is_for_readers else self.report)

    def __repr__(self) -> str:
        return self.render(self.options.format)

    def _repr_html_(self) -> str | None:
        """Return the tables for a notebook. A format that was asked for is shown as its source."""
        return (
            formats.as_html_tables(self._for_readers()) if self.options.format == "text" else None
        )

    def _for_readers(self) -> Report:
        if self.only_searches and self.options.target is None and self.options.by is None:
            # The tables of configurations would rank paused trials beside finished ones.
            return replace(self.report, environments=[])
        return self.report


def _compare_runs(
    paths: Sequence[Path],
    options: ReportOptions,
    filters: Sequence[Filter],
    score_is_given: bool,
) -> Findings:
    """Load and compare the runs under the paths. Nothing is printed or written.

    Searches are summarised and ranked by what they tune, unless filters or a score are given.
    """
    searches = {} if filters or score_is_given else find_searches(paths)
    runs = load_runs(
        paths, options, filters, by_step=bool(searches) or options.score not in ("train", "success")
    )
    _warn_of_unstarted_jobs(paths)
    summaries = [summarise_search(sweep, search) for sweep, search in searches.items()]
    only_searches = all(
        any(run.folder.path.is_relative_to(sweep.path) for sweep in searches) for run in runs
    )
    if only_searches and any(rung.trials for summary in summaries for rung in summary.rungs):
        by_success = all(summary.is_success for summary in summaries)
        options = replace(options, score="eval_success" if by_success else "eval")
    if not score_is_given and all(run.has_only_evaluations for run in runs):
        options = replace(options, score="eval")
    with_searches = replace(build_report(runs, options), searches=summaries)
    return Findings(with_searches, runs, options, only_searches)


def make_report(
    paths: Sequence[Path],
    options: ReportOptions,
    filters: Sequence[Filter] = (),
    *,
    score_is_given: bool = False,
) -> Findings:
    """Compare the runs under the paths, and write `options.out` if it is set."""
    suffixes = [*_FORMAT_OF_SUFFIX, *FIGURE_FORMATS]
    out = None if options.out is None else output_path("out", options.out, suffixes)
    if options.score == "test" and options.target is not None:
        raise InputError("target= needs a curve, and the test is scored once. Use score=eval.")
    findings = _compare_runs(paths, options, filters, score_is_given)
    if out:
        _write(findings, out)
    return findings


def _write(findings: Findings, out: Path) -> None:
    inputs = [file for run in findings.runs for file in run.folder.all_files]
    inputs += [run.folder.run.record_file for run in findings.runs]
    if findings.options.reference:
        inputs.append(Path(findings.options.reference).expanduser())
    refuse_overwriting("out", out, inputs)
    suffix = out.suffix.lower()
    if suffix in FIGURE_FORMATS:
        content = _figure(findings, suffix)
    else:
        text = findings.render(_FORMAT_OF_SUFFIX[suffix])
        content = f"{text}\n".encode(errors="backslashreplace")
    with writing(out) as file:
        file.write(content)


def _figure(findings: Findings, suffix: str) -> bytes:
    from rlx.analysis.plot.figure import to_bytes
    from rlx.analysis.report.figures import draw_aggregate

    aggregate, options = findings.report.aggregate, findings.options
    if not aggregate:
        raise InputError(
            f"out={options.out} is for the figures across environments, and no configuration here "
            "has scores in two. rlx plot draws each environment's curves."
        )
    size = PlotOptions(width=options.width, height=options.height)
    draw = functools.partial(draw_aggregate, aggregate, options.figure, size)
    return to_bytes(draw, size.dpi, suffix)


def _warn_of_unstarted_jobs(paths: Sequence[Path]) -> None:
    """Warn of a sweep's jobs that have no folder yet, since nothing else shows their absence."""
    for sweep in dict.fromkeys(sweep for path in paths for sweep in find_sweeps(path)):
        if jobs := list(unstarted_jobs(sweep)):
            missing = counted(len(jobs), "job")
            log.warning("%s: the report lacks %s not yet started", sweep.path, missing)
