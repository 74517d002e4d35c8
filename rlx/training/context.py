"""What every training process has, whatever its role."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlx.config.schema import TrainConfig
from rlx.distributed.group import PeerWaits
from rlx.runs.folder import RunFolder
from rlx.runs.ranks import store_file
from rlx.system.signals import StopRequest
from rlx.training.heartbeat import HeartbeatThread
from rlx.training.stopwatch import Stopwatch


@dataclass(frozen=True)
class RankContext:
    """One rank's run, settings and clocks, and its means of being watched and stopped."""

    run: RunFolder
    config: TrainConfig
    stop: StopRequest
    heartbeat: HeartbeatThread
    owns_terminal: bool
    callbacks: Sequence[Any] = ()  # those that were given from Python
    waits: PeerWaits = field(default_factory=PeerWaits)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def rank(self) -> int:
        """This process's rank. A parameter server's is the number of workers."""
        return self.heartbeat.message.rank

    @property
    def store(self) -> Path:
        """The file in which the ranks find each other's addresses."""
        return store_file(self.run, self.heartbeat.message.attempt)

    @property
    def elapsed(self) -> float:
        """Seconds of training, over all resumes."""
        return self.heartbeat.clock.now()

    def set_elapsed(self, seconds: float) -> None:
        """Put the training time where a checkpoint or a server has it."""
        self.heartbeat.clock.set(seconds)

    def time_spent(self) -> dict[str, float]:
        """The training time by activity."""
        return {**self.stopwatch.seconds, "communication": self.waits.seconds}
