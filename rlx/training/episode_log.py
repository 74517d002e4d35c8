"""One rank's Monitor files, and the scores that its charts and heartbeat show."""

import contextlib
import resource
import statistics
from collections import deque
from pathlib import Path

from rlx.config.schema import TrainConfig
from rlx.envs.games import Episode
from rlx.runs.folder import RunFolder
from rlx.runs.monitor_writer import MonitorWriter
from rlx.runs.recent import WINDOW, Recent, Result


class EpisodeLog:
    def __init__(self, run: RunFolder, config: TrainConfig, rank: int, started: float) -> None:
        _allow_many_open_files()
        run.monitors.mkdir(exist_ok=True)
        header = {
            "t_start": started,
            "env_id": config.env.env_id,
            "rlx": 1,
            "frame_skip": config.env.frames_per_step,
        }
        columns = ["step", *config.env.info_keys]
        self._writers = [
            MonitorWriter(run.monitor(rank, env), header, columns) for env in range(config.n_envs)
        ]
        self._rank = rank
        self.count = 0
        self._latest: deque[Result] = deque(maxlen=WINDOW)
        self._uncharted: deque[Episode] = deque()

    def add(self, episodes: list[Episode], step: int, seconds: float) -> None:
        for env, score, length, extras in episodes:
            self._writers[env].write(score, length, seconds, (step, *extras))
            self.count += 1
            self._latest.append((step, score, length))
        self._uncharted += episodes

    def recent(self) -> Recent:
        """The episodes since this process started."""
        return Recent(self.count, list(self._latest))

    def take_scalars(self) -> dict[str, float]:
        """Each environment's mean return since the last call."""
        scores: dict[int, list[float]] = {}
        while self._uncharted:
            episode = self._uncharted.popleft()
            scores.setdefault(episode.env, []).append(episode.score)
        return {f"env/{self._rank}.{env}": statistics.fmean(each) for env, each in scores.items()}

    def sizes(self) -> dict[Path, int]:
        return {writer.path: writer.size for writer in self._writers}

    def close(self) -> None:
        for writer in self._writers:
            writer.close()


def _allow_many_open_files() -> None:
    # Each environment holds a file and its lock open.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
