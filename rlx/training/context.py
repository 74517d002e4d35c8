"""What every training process has, whatever its role: its run, its clocks and its stop signal."""

import collections
import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rlx.config.schema import TrainConfig
from rlx.distributed.group import PeerWaits
from rlx.runs.ranks import store_file
from rlx.runs.run import Run
from rlx.system.signals import StopRequest
from rlx.training.heartbeat import HeartbeatThread


class Stopwatch:
    """The seconds spent on each activity, such as "learning" or "saving"."""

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


@dataclass(frozen=True)
class RankContext:
    """The surroundings of one rank."""

    run: Run
    config: TrainConfig
    stop: StopRequest
    heartbeat: HeartbeatThread
    owns_terminal: bool  # whether it may draw a progress bar
    callbacks: Sequence[object] = ()  # those given from Python
    waits: PeerWaits = field(default_factory=PeerWaits)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def rank(self) -> int:
        """This process's rank. A parameter server comes after its workers."""
        return self.heartbeat.message.rank

    @property
    def is_server(self) -> bool:
        """Whether this process is a parameter server."""
        return self.rank == self.config.hardware.world_size

    @property
    def is_worker(self) -> bool:
        """Whether this process sends its gradients to a parameter server."""
        return self.config.uses_parameter_server and not self.is_server

    @property
    def is_main_rank(self) -> bool:
        """Whether this process runs the hooks and reports for the whole run."""
        return self.is_server if self.config.uses_parameter_server else self.rank == 0

    @property
    def has_user_code(self) -> bool:
        """Whether the run has callbacks, or a subclass of the algorithm."""
        return bool(self.config.callbacks or self.callbacks or self.config.algo._target_)

    @property
    def end_step(self) -> int:
        """The step at which training ends: the budget, or where a search pauses the run."""
        return self.run.record.pause_at or self.config.total_timesteps

    @property
    def store(self) -> Path:
        """The file in which the ranks find each other's addresses."""
        return store_file(self.run, self.heartbeat.message.attempt)

    @property
    def elapsed(self) -> float:
        """The seconds of training, over all resumes."""
        return self.heartbeat.clock.now()

    def set_elapsed(self, seconds: float) -> None:
        """Set the training time to that of a checkpoint or a server."""
        self.heartbeat.clock.set(seconds)

    def time_spent(self) -> dict[str, float]:
        """Return the training time by activity."""
        return {**self.stopwatch.seconds, "communication": self.waits.seconds}
