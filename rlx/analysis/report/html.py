"""A report as one page that needs nothing beside it."""

import base64
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2

from rlx.analysis import text
from rlx.analysis.data.grouping import group_runs
from rlx.analysis.data.loading import Run
from rlx.analysis.options import PlotOptions, ReportOptions
from rlx.analysis.plot.chart import chart_of_groups
from rlx.analysis.plot.figure import render
from rlx.analysis.report import tables as report_tables
from rlx.analysis.report.comparison import Report
from rlx.analysis.report.figures import render_aggregate, render_progress
from rlx.analysis.report.run_summary import has_scores
from rlx.analysis.report.search import SearchSummary
from rlx.analysis.report.search_tables import EXPLANATION, search_section

MAX_VIDEO_BYTES = 50 << 20

_SVG = "image/svg+xml"
_VIDEO_TYPES = {".mp4": "video/mp4", ".gif": "image/gif"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Video:
    """A video on the page."""

    name: str
    address: str | None  # None when the page has no room left for it


def as_html(report: Report, runs: Sequence[Run], options: ReportOptions) -> str:
    """The report as one page that needs no network."""
    templates = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return templates.from_string(source).render(
        report=report,
        curves=_curves(runs, options) if report.environments else {},
        searches=[(search_section(each, None), _progress(each)) for each in report.searches],
        search_explanation=EXPLANATION,
        figures=_figures(report),
        videos=_videos(runs),
        tables=report_tables,
        text=text,
    )


def _curves(runs: Sequence[Run], options: ReportOptions) -> dict[str | None, str]:
    groups, curves = group_runs(runs, options.by), {}
    drawn = [run for run in runs if len(run.episodes) or has_scores([run], options)]
    for environment in dict.fromkeys(run.environment for run in drawn):
        own = [each for each in groups if each.environment == environment]
        its = [run for group in own for run in group.runs]
        y = options.score if options.score != "train" and has_scores(its, options) else "reward"
        window = None if y.startswith("eval") else options.window
        plot = PlotOptions(y=y, window=window, width=8, dpi=150)
        curves[environment] = _data_address(_SVG, render(chart_of_groups(own, plot), plot, ".svg"))
    return curves


def _progress(search: SearchSummary) -> str | None:
    if not search.progress:
        return None
    return _data_address(_SVG, render_progress(search, PlotOptions(width=8), ".svg"))


def _figures(report: Report) -> dict[str, str]:
    """The figures across environments, by their titles."""
    if not (overall := report.aggregate):
        return {}
    titles = {"metrics": "Aggregate metrics", "profile": "Performance profiles"}
    if any(group.efficiency for group in overall.groups):
        titles["efficiency"] = "Sample efficiency"
    return {
        title: _data_address(_SVG, render_aggregate(overall, kind, PlotOptions(width=8), ".svg"))
        for kind, title in titles.items()
    }


def _videos(runs: Sequence[Run]) -> dict[str, Video]:
    """The latest video of each run, by the run's name."""
    videos, room = {}, MAX_VIDEO_BYTES
    for run in runs:
        for path in run.folder.videos()[-1:]:
            try:
                address = None
                if (size := path.stat().st_size) <= room:
                    address = _data_address(_VIDEO_TYPES[path.suffix], path.read_bytes())
                    room -= size
                videos[run.name] = Video(text.printable(path.name), address)
            except OSError as error:
                log.warning("%s: skipped, because it cannot be read (%s)", path, error.strerror)
    return videos


def _data_address(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
