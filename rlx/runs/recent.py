"""A run's latest episodes, read quickly from the ends of its own Monitor files."""

import contextlib
import statistics
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from rlx.runs.folder import MONITOR_SUFFIX, RunFolder

WINDOW = 100
_HEADER_LINES = 2

Result = tuple[int, float, int]  # step, score, length


class Recent(NamedTuple):
    """A count of episodes, and the latest of them."""

    episodes: int  # all of them, not only the latest
    latest: list[Result]

    @property
    def score(self) -> float | None:
        """The mean return of the latest episodes."""
        return statistics.fmean(score for _, score, _ in self.latest) if self.latest else None

    @property
    def length(self) -> float | None:
        """Their mean length."""
        return statistics.fmean(length for *_, length in self.latest) if self.latest else None


def pooled(parts: Iterable[Recent]) -> Recent:
    """The latest episodes over several ranks or files."""
    parts = list(parts)
    latest = sorted((each for part in parts for each in part.latest), key=lambda each: each[0])
    return Recent(sum(part.episodes for part in parts), latest[-WINDOW:])


def read_recent(run: RunFolder) -> Recent:
    """The latest episodes in a run's Monitor files."""
    parts = []
    for path in sorted(
        run.monitors.glob(f"*{MONITOR_SUFFIX}"), key=lambda p: (len(p.name), p.name)
    ):
        with open(path, "rb") as file:
            lines = deque(enumerate(file, 1 - _HEADER_LINES), WINDOW)
        latest = []
        for _, line in lines:
            with contextlib.suppress(ValueError):
                score, length, _, step = line.split(b",")[:4]
                latest.append((int(step), float(score), int(length)))
        parts.append(Recent(max(lines[-1][0], 0) if lines else 0, latest))
    return pooled(parts)
