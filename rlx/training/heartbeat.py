"""The background thread that shows a rank to be alive, however long its main thread is busy."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable

from rlx.errors import RlxError
from rlx.runs.folder import RunFolder
from rlx.runs.ranks import Heartbeat, Stage, write_heartbeat
from rlx.system.clock import AwakeClock, StallWatch

_TICK_SECONDS = 0.5
# Only `rlx status` reads the heartbeat of a run that has one rank, so it can be rarer.
_UNWATCHED_BEAT_SECONDS = 2.0

log = logging.getLogger(__name__)


class HeartbeatThread:
    """Writes a rank's heartbeat twice a second, after the tasks given to `each_tick`."""

    def __init__(self, run: RunFolder, rank: int, attempt: str, *, is_watched: bool = True) -> None:
        self.message = Heartbeat(
            rank=rank, attempt=attempt, host=socket.gethostname(), pid=os.getpid()
        )
        self.clock, self.stalls = AwakeClock(), StallWatch()
        self._reported: set[type] = set()
        self._run = run
        self._beat_gap = 0.0 if is_watched else _UNWATCHED_BEAT_SECONDS
        self._next_beat = 0.0
        self._tasks: list[Callable[[], object]] = [self.clock.now]
        self._ticking = threading.RLock()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._thread.start()

    def each_tick(self, task: Callable[[], object]) -> None:
        """Call `task` in the background thread, twice a second."""
        self._tasks.append(task)

    def set_stage(self, stage: Stage) -> None:
        """Say in the heartbeat and in the log which stage the rank has reached."""
        if stage is self.message.stage:
            return
        self.message.stage, self._next_beat = stage, 0.0
        name = "Server" if self.message.is_server else f"Rank {self.message.rank}"
        log.info("%s on %s: %s", name, self.message.host, stage, extra={"file_only": True})

    def end_tasks(self) -> None:
        """Run the tasks a last time. The heartbeat goes on while the process winds up."""
        with self._ticking:
            self._tick()
            self._tasks = []
            self.message.waiting = 0.0

    def close(self) -> None:
        """End the thread, with a last heartbeat."""
        self._ended.set()
        self._thread.join()
        self.message.stage, self._next_beat = Stage.STOPPED, 0.0
        self._tick()

    def _beat(self) -> None:
        self._tick()
        while not self._ended.wait(_TICK_SECONDS):
            self._tick()

    def _tick(self) -> None:
        with self._ticking:
            for task in self._time_stall, *self._tasks:
                try:
                    task()
                except (OSError, RlxError):
                    # The main thread meets a full disk too, and knows what to do about it.
                    pass
                except Exception as error:
                    if type(error) not in self._reported:
                        self._reported.add(type(error))
                        log.warning("Reporting progress failed; training goes on.", exc_info=True)
            if time.monotonic() >= self._next_beat:
                self._next_beat = time.monotonic() + self._beat_gap
                self.message.time = time.time()
                write_heartbeat(self._run, self.message)

    def _time_stall(self) -> None:
        self.message.stuck, self.message.stuck_in = self.stalls.poll()
