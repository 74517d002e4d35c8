"""What every training process has, whatever its role."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from stable_baselines3.common.base_class import BaseAlgorithm

from rlx.config.schema import TrainConfig
from rlx.distributed.team import Waits
from rlx.runs.folder import RunFolder
from rlx.runs.ranks import store_file
from rlx.system.signals import StopRequest
from rlx.training.stopwatch import Stopwatch
from rlx.training.vitals import Vitals


@dataclass(frozen=True)
class Seat:
    run: RunFolder
    config: TrainConfig
    stop: StopRequest
    vitals: Vitals
    waits: Waits
    stopwatch: Stopwatch
    owns_terminal: bool

    @property
    def rank(self) -> int:
        return self.vitals.heartbeat.rank

    @property
    def store(self) -> Path:
        return store_file(self.run, self.vitals.heartbeat.attempt)

    def time_spent(self) -> dict[str, float]:
        return {**self.stopwatch.seconds, "communication": self.waits.seconds}


class Trainee(Protocol):
    """Holds the weights and moves them on: a rank's learner, or a parameter server."""

    model: BaseAlgorithm
    steps: int

    @property
    def scalars(self) -> dict[str, float]:
        """Those of the last update."""

    def advance(self, next_due: int) -> None:
        """Make one iteration. A few short ones may follow it, until step `next_due` is reached."""

    def state_dict(self) -> dict[str, Any]:
        """A copy of all but the weights and the replay buffer."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def log_sizes(self) -> dict[Path, int]: ...

    def flush_charts(self) -> None: ...
