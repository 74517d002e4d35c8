"""A run's latest episodes, read quickly from the ends of its own Monitor files."""

import contextlib
import csv
import itertools
import statistics
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from rlx.config.environments import SUCCESS_KEY
from rlx.runs.folder import MONITOR_SUFFIX, RunFolder

WINDOW = 100
_HEADER_LINES = 2

Result = tuple[int, float, int, bool | None]  # step, score, length, and success if it is logged


class Recent(NamedTuple):
    """A count of episodes, and the latest of them."""

    episodes: int  # all of them, not only the latest
    latest: list[Result]

    @property
    def score(self) -> float | None:
        """The mean return of the latest episodes."""
        return statistics.fmean(each[1] for each in self.latest) if self.latest else None

    @property
    def length(self) -> float | None:
        """Their mean length."""
        return statistics.fmean(each[2] for each in self.latest) if self.latest else None

    @property
    def success_rate(self) -> float | None:
        """The fraction of them that succeeded."""
        known = [success for *_, success in self.latest if success is not None]
        return statistics.fmean(known) if known else None


def succeeded(value: Any) -> bool:
    """Whether is_success, or its cell in a log, means success. An absent one does not."""
    text = str(value.tolist() if hasattr(value, "tolist") else value).strip("[]")
    return text.lower() not in ("", "none", "false", "0", "0.0", "-0.0", "nan")


def pooled(parts: Iterable[Recent]) -> Recent:
    """The latest episodes over several ranks or files."""
    parts = list(parts)
    latest = sorted((each for part in parts for each in part.latest), key=lambda each: each[0])
    return Recent(sum(part.episodes for part in parts), latest[-WINDOW:])


def read_recent(run: RunFolder, after: int = 0) -> Recent:
    """The latest episodes in a run's Monitor files, of those that ended `after` a step."""
    parts = []
    for path in sorted(
        run.monitors.glob(f"*{MONITOR_SUFFIX}"), key=lambda p: (len(p.name), p.name)
    ):
        with open(path, errors="replace", newline="\n") as file:
            header = list(itertools.islice(file, _HEADER_LINES))
            lines = deque(enumerate(file, 1), WINDOW)
        columns, latest = _cells(header[-1] if header else ""), []
        for _, line in lines:
            with contextlib.suppress(ValueError):
                score, length, _, step, *_ = cells = _cells(line)
                cell = dict(zip(columns, cells, strict=False)).get(SUCCESS_KEY)
                success = None if cell is None else succeeded(cell)
                if int(step) > after:
                    latest.append((int(step), float(score), int(length), success))
        parts.append(Recent(lines[-1][0] if lines else 0, latest))
    return pooled(parts)


def _cells(line: str) -> list[str]:
    try:
        return next(csv.reader([line]), [])
    except csv.Error:
        return line.split(",")[:4]  # a cell is too long for csv, or the row is damaged
