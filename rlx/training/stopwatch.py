"""Where a run's time goes."""

import collections
import contextlib
import time
from collections.abc import Iterator, Mapping


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: collections.defaultdict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[activity] += time.perf_counter() - start


def describe_shares(seconds: Mapping[str, float], elapsed: float) -> str:
    other = elapsed - sum(seconds.values())
    shares = {**seconds, "other": other} if other > 0.01 * elapsed else seconds
    total = sum(shares.values()) or 1.0
    largest_first = sorted(shares.items(), key=lambda share: -share[1])
    return ", ".join(f"{name} {spent / total:.0%}" for name, spent in largest_first if spent)
