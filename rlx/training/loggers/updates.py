"""The logger of a model, which takes the values that its updates record."""

import time
from collections.abc import Callable
from typing import Any

from stable_baselines3.common import logger as sb3

from rlx.training.loggers.base import Logger

_POINTS_IN_A_RUN = 100
_LONGEST_SECONDS = 1.0


class UpdateLogger(sb3.Logger):
    """SB3's logger, which sends a value to `loggers` once, at the step at which it was recorded.

    A value that is recorded again before `send` replaces the earlier one. Only the thread that
    trains may use it.
    """

    def __init__(
        self,
        loggers: list[Logger],
        steps: Callable[[], int],
        total_timesteps: int,
        points: int = _POINTS_IN_A_RUN,
    ) -> None:
        super().__init__(folder=None, output_formats=[])
        self.loggers, self._steps = loggers, steps
        self._stride = total_timesteps // points
        self._unsent: dict[str, int] = {}  # the step at which each was recorded
        self.next_step, self._next_time = 0, 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a model, or a pickle that leads to one, gets a logger that writes nothing."""
        return sb3.Logger, (None, [])

    def record(self, key: str, value: Any, exclude: Any = None) -> None:
        self.name_to_value[key] = value
        self._unsent[key] = self._steps()

    def dump(self, step: int = 0) -> None:
        """Nothing waits for this: `send_if_due` is called after each update."""

    def send_if_due(self) -> None:
        """Send what is new at `next_step`, and at least every second."""
        if self._steps() >= self.next_step or time.monotonic() > self._next_time:
            self.send()

    def send(self) -> None:
        """Send what has been recorded since the last time."""
        unsent, self._unsent = self._unsent, {}
        self.next_step = self._steps() + self._stride
        self._next_time = time.monotonic() + _LONGEST_SECONDS
        for step in sorted(set(unsent.values())):
            scalars = self._scalars([key for key, at in unsent.items() if at == step], step)
            for logger in self.loggers:
                logger.log(step, scalars)

    def _scalars(self, keys: list[str], step: int) -> dict[str, float]:
        """The values to send, of the keys that were recorded at one step."""
        return {key: self.name_to_value[key] for key in keys}
