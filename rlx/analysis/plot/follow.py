"""Keeping up with logs that are being written."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlx.analysis.data.loading import (
    Run,
    problems_of,
    read_runs,
    report_assumptions,
    report_problems,
    require_episodes,
)
from rlx.analysis.options import PlotOptions
from rlx.runs.discovery import LogFolder, find_logs
from rlx.runs.filters import Filter
from rlx.runs.scalars import event_files
from rlx.runs.sweep import find_sweeps

log = logging.getLogger(__name__)


def follow(
    paths: Sequence[Path],
    options: PlotOptions,
    filters: Sequence[Filter] = (),
    by_step: bool = False,
) -> Iterator[list[Run]]:
    """Yield the runs whenever their logs change, until none of them is training.

    Other tools do not say when they are done, so their logs are followed until Ctrl-C.
    """
    shown_sizes, reported, waiting, has_shown = None, set(), False, False
    while True:
        # Asked before the logs are looked at, so that the last picture has the last episode.
        done = _is_over(paths, find_logs(paths, filters))
        folders = find_logs(paths, filters)
        if (sizes := _sizes(folders)) != shown_sizes or (done and waiting):
            shown_sizes = sizes
            runs = read_runs(folders, options)
            problems = problems_of(runs)
            report_problems([each for each in problems if each not in reported], options.strict)
            reported.update(problems)
            if done or any(len(run.episodes) for run in runs):
                require_episodes(runs, paths, by_step)
                if not has_shown:
                    report_assumptions(runs)
                waiting, has_shown = False, True
                yield runs
            elif not waiting:
                log.info("Waiting for the first episode. Ctrl-C stops.")
                waiting = True
        if done:
            return
        time.sleep(options.interval)


def _is_over(paths: Sequence[Path], folders: Sequence[LogFolder]) -> bool:
    if not folders or not all(folder.record for folder in folders):
        return False
    if any(folder.run.is_starting() or folder.run.is_live() for folder in folders):
        return False
    # Between two jobs of a sweep no run is live.
    return not any(sweep.is_live() for path in paths for sweep in find_sweeps(path))


def _sizes(folders: Sequence[LogFolder]) -> dict[Path, int]:
    sizes = {}
    for folder in folders:
        scores = folder.run.evaluations, folder.sb3_evaluations
        for file in (*folder.files, *scores, *event_files(folder.run)):
            with contextlib.suppress(OSError):
                sizes[file] = file.stat().st_size
    return sizes
