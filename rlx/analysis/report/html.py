"""A report as one HTML page, with its figures and videos embedded. The template is page.html."""

import base64
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import resources

import jinja2
from matplotlib.figure import Figure

from rlx.analysis import text
from rlx.analysis.grouping import group_runs, partition
from rlx.analysis.labels import apply_labels
from rlx.analysis.loading import LoadedRun, has_returns
from rlx.analysis.options import AggregateFigure, PlotOptions, ReportOptions
from rlx.analysis.plot.chart import chart_of_groups
from rlx.analysis.plot.figure import draw, to_bytes
from rlx.analysis.report import formats
from rlx.analysis.report.aggregate import Aggregate
from rlx.analysis.report.comparison import Report, has_scores
from rlx.analysis.report.figures import draw_aggregate, draw_progress
from rlx.analysis.report.search import EXPLANATION, search_section

MAX_VIDEO_BYTES = 50 << 20  # for all the videos of a page together

_FIGURE_WIDTH, _DPI = 8, 150
_VIDEO_TYPES = {".mp4": "video/mp4", ".gif": "image/gif"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Video:
    """A video on the page."""

    name: str
    url: str | None  # None if the page has no room left for the video


def as_html(report: Report, runs: Sequence[LoadedRun], options: ReportOptions) -> str:
    """Format a report as one page that needs no network and no other file."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    searches = [
        (
            search_section(search, None),
            _svg_url(partial(draw_progress, search, _FIGURE_WIDTH)) if search.progress else None,
        )
        for search in report.searches
    ]
    return environment.from_string(template).render(
        report=report,
        curves=_learning_curves(runs, options) if report.environments else {},
        searches=searches,
        search_explanation=EXPLANATION,
        figures=_aggregate_figures(report.aggregate) if report.aggregate else {},
        videos=_latest_videos(runs),
        formats=formats,
        text=text,
    )


def _learning_curves(runs: Sequence[LoadedRun], options: ReportOptions) -> dict[str | None, str]:
    """Return a figure for each environment: of the ranked score, or else of training returns."""
    urls = {}
    all_groups = apply_labels(group_runs(runs, options.by), options.labels)
    by_environment = partition(all_groups, lambda group: group.environment)
    for environment, groups in by_environment.items():
        own_runs = [run for group in groups for run in group.runs]
        # The test is scored once, so the evaluations stand in for its curve.
        curve = replace(options, score="eval") if options.score == "test" else options
        is_scored = has_scores(own_runs, curve)
        if is_scored or any(map(has_returns, own_runs)):
            y = curve.score if is_scored and curve.score != "train" else "reward"
            window = None if y.startswith("eval") else options.window
            plot = PlotOptions(y=y, window=window, width=_FIGURE_WIDTH)
            urls[environment] = _svg_url(partial(draw, chart_of_groups(groups, plot), plot))
    return urls


def _aggregate_figures(aggregate: Aggregate) -> dict[str, str]:
    """Return the figures across environments, by their titles."""
    kinds: dict[str, AggregateFigure] = {
        "Aggregate metrics": "metrics",
        "Performance profiles": "profile",
    }
    if any(group.efficiency for group in aggregate.groups):
        kinds["Sample efficiency"] = "efficiency"
    size = PlotOptions(width=_FIGURE_WIDTH)
    return {
        title: _svg_url(partial(draw_aggregate, aggregate, kind, size))
        for title, kind in kinds.items()
    }


def _latest_videos(runs: Sequence[LoadedRun]) -> dict[str, Video]:
    """Return the latest video of each run, by the run's name."""
    videos, bytes_left = {}, MAX_VIDEO_BYTES
    for run in runs:
        for path in run.folder.videos()[-1:]:
            try:
                url = None
                if (size := path.stat().st_size) <= bytes_left:
                    url = _data_url(_VIDEO_TYPES[path.suffix], path.read_bytes())
                    bytes_left -= size
                videos[run.name] = Video(text.printable(path.name), url)
            except OSError as error:
                log.warning("%s: skipped, because it cannot be read (%s)", path, error.strerror)
    return videos


def _svg_url(make_figure: Callable[[], Figure]) -> str:
    return _data_url("image/svg+xml", to_bytes(make_figure, _DPI, ".svg"))


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
