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

MAX_VIDEO_BYTES = 50 << 20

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
        curves=_curves(runs, options),
        videos=_videos(runs),
        tables=report_tables,
        text=text,
    )


def _curves(runs: Sequence[Run], options: ReportOptions) -> dict[str | None, str]:
    plot = PlotOptions(window=options.window, width=8, dpi=150)
    groups = group_runs(runs, options.by)
    curves = {}
    for environment in dict.fromkeys(run.environment for run in runs if len(run.episodes)):
        chart = chart_of_groups([each for each in groups if each.environment == environment], plot)
        curves[environment] = _data_address("image/svg+xml", render(chart, plot, ".svg"))
    return curves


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
