"""When scalars go to TensorBoard."""

import threading
import time
from collections.abc import Callable

from rlx.runs.board import Board
from rlx.runs.recent import Recent

_POINTS_IN_A_RUN = 500
_LONGEST_SECONDS = 2.0
# A point costs half a millisecond. So the shortest gap grows with the run's age, within these.
_SHORTEST_SECONDS = 0.05, 0.5
_SHORTEST_SHARE = 0.1


class Charts:
    """Takes a point from `scalars` every so many steps, and in any case every two seconds."""

    def __init__(
        self,
        board: Board,
        steps: Callable[[], int],
        scalars: Callable[[], dict[str, float]],
        total_timesteps: int,
    ) -> None:
        self.board = board
        self._steps, self._scalars = steps, scalars
        self._stride = total_timesteps // _POINTS_IN_A_RUN
        self._last_step = steps()
        self._started = self._last_time = time.monotonic()
        self._lock = threading.Lock()

    def write_if_due(self) -> None:
        waited = time.monotonic() - self._last_time
        least, most = _SHORTEST_SECONDS
        shortest = min(max((self._last_time - self._started) * _SHORTEST_SHARE, least), most)
        if waited > shortest and (
            waited > _LONGEST_SECONDS or self._steps() - self._last_step >= self._stride
        ):
            self.write()

    def write(self) -> None:
        with self._lock:
            step = self._steps()
            if step > self._last_step:
                self._last_step, self._last_time = step, time.monotonic()
                self.board.add(step, self._scalars())


def rollout_scalars(recent: Recent) -> dict[str, float]:
    if recent.score is None or recent.length is None:
        return {}
    return {"rollout/ep_rew_mean": recent.score, "rollout/ep_len_mean": recent.length}
