"""Where a run's time goes."""

import collections
import contextlib
import time
from collections.abc import Iterator, Mapping


class Stopwatch:
    """Adds up the seconds spent on each activity."""

    def __init__(self) -> None:
        self.seconds: collections.defaultdict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Count the time inside the block towards an activity."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[activity] += time.perf_counter() - start


def describe_time_spent(seconds: Mapping[str, float], elapsed: float) -> str:
    """Each activity's percentage of the training time, largest first."""
    other = elapsed - sum(seconds.values())
    parts = {**seconds, "other": other} if other > 0.01 * elapsed else seconds
    total = sum(parts.values()) or 1.0
    largest_first = sorted(parts.items(), key=lambda part: -part[1])
    return ", ".join(f"{name} {spent / total:.0%}" for name, spent in largest_first if spent)
