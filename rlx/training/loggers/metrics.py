"""When metrics go to the loggers."""

import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from rlx.runs.folder import RunFolder
from rlx.runs.recent import Recent
from rlx.training.loggers.base import Logger
from rlx.training.loggers.tensorboard import TensorBoardLogger

_POINTS_IN_A_RUN = 500
_LONGEST_SECONDS = 2.0
# A point costs half a millisecond. So the shortest gap grows with the run's age, within these.
_SHORTEST_SECONDS = 0.05, 0.5
_FRACTION_OF_AGE = 0.1


def open_loggers(run: RunFolder, step: int) -> list[Logger]:
    """The loggers that get a run's pooled metrics, which it has rewound to `step`."""
    return [TensorBoardLogger(run, step)]


class MetricsLogger(Logger):
    """Samples `scalars` for the loggers every so many steps, and at least every two seconds."""

    def __init__(
        self,
        loggers: list[Logger],
        steps: Callable[[], int],
        scalars: Callable[[], dict[str, float]],
        total_timesteps: int,
    ) -> None:
        self.loggers = loggers
        self._steps, self._scalars = steps, scalars
        self._stride = total_timesteps // _POINTS_IN_A_RUN
        self._last_step = steps()
        self._started = self._last_time = time.monotonic()
        self._lock = threading.Lock()

    def write_if_due(self) -> None:
        """Sample the metrics, if enough steps or time have passed."""
        waited = time.monotonic() - self._last_time
        least, most = _SHORTEST_SECONDS
        shortest = min(max((self._last_time - self._started) * _FRACTION_OF_AGE, least), most)
        if waited > shortest and (
            waited > _LONGEST_SECONDS or self._steps() - self._last_step >= self._stride
        ):
            self.write()

    def write(self) -> None:
        """Sample the metrics, unless this step has been sampled."""
        with self._lock:
            step = self._steps()
            if step > self._last_step:
                self._last_step, self._last_time = step, time.monotonic()
                self.log(step, self._scalars())

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        for logger in self.loggers:
            logger.log(step, scalars)

    def log_sizes(self) -> dict[Path, int]:
        return {path: size for each in self.loggers for path, size in each.log_sizes().items()}

    def close(self) -> None:
        for logger in self.loggers:
            logger.close()


def rollout_scalars(recent: Recent) -> dict[str, float]:
    """The mean return, length and success of the latest episodes, under SB3's names."""
    means = {
        "rollout/ep_rew_mean": recent.score,
        "rollout/ep_len_mean": recent.length,
        "rollout/success_rate": recent.success_rate,
    }
    return {name: mean for name, mean in means.items() if mean is not None}
