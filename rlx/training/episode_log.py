"""One rank's Monitor files, and the scores that its metrics and heartbeat show."""

import contextlib
import resource
import statistics
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rlx.config.environments import SUCCESS_KEY
from rlx.config.schema import TrainConfig
from rlx.envs.tracker import Episode
from rlx.monitor.writer import MonitorWriter
from rlx.runs.folder import RunFolder
from rlx.runs.logs import WINDOW, Recent, Result, succeeded


def monitor_layout(config: TrainConfig, started: float) -> tuple[dict[str, Any], list[str]]:
    """The header of a run's Monitor files, and their columns after r, l and t."""
    header = {
        "t_start": started,
        "env_id": config.env.env_id,
        "rlx": 1,
        "frame_skip": config.env.frames_per_step,
    }
    return header, ["step", *config.env.info_columns]


class EpisodeLog:
    """Writes one rank's episodes to its Monitor files, and remembers the latest."""

    def __init__(self, run: RunFolder, config: TrainConfig, rank: int, started: float) -> None:
        self._limit = contextlib.ExitStack()
        self._limit.enter_context(_many_open_files())
        run.monitors.mkdir(exist_ok=True)
        header, columns = monitor_layout(config, started)
        self._writers = [
            MonitorWriter(run.monitor(rank, env), header, columns) for env in range(config.n_envs)
        ]
        self._rank, self._columns, self._sums = rank, config.env.info_columns, config.env.info_sums
        self.count = 0
        self._latest: deque[Result] = deque(maxlen=WINDOW)
        self._unlogged: deque[Episode] = deque()

    def add(self, episodes: list[Episode], step: int, seconds: float) -> None:
        """Write the episodes that ended at one step."""
        for env, score, length, extras in episodes:
            self._writers[env].write(score, length, seconds, (step, *extras))
            self.count += 1
            success = None
            if SUCCESS_KEY in self._columns:
                success = succeeded(extras[self._columns.index(SUCCESS_KEY)])
            self._latest.append((step, score, length, success))
        self._unlogged += episodes

    def recent(self) -> Recent:
        """The episodes since this process started."""
        return Recent(self.count, list(self._latest))

    def take_scalars(self) -> dict[str, float]:
        """The means since the last call: each environment's return, and `env.info_sums`."""
        values: dict[str, list[float]] = {}
        while self._unlogged:
            env, score, _, extras = self._unlogged.popleft()
            values.setdefault(f"env/{self._rank}.{env}", []).append(score)
            for key in self._sums:
                values.setdefault(f"info_sums/{key}", []).append(extras[self._columns.index(key)])
        return {name: statistics.fmean(each) for name, each in values.items()}

    def sizes(self) -> dict[Path, int]:
        """The size of each file."""
        return {writer.path: writer.size for writer in self._writers}

    def close(self) -> None:
        """Close the files."""
        for writer in self._writers:
            writer.close()
        self._limit.close()


@contextlib.contextmanager
def _many_open_files() -> Iterator[None]:
    # Each environment holds a file and its lock open.
    usual, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (usual, most))
