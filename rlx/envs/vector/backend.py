"""Where environments run."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Backend:
    """Where a pool's environments run, and how patient it is with them."""

    kind: Literal["inline", "process", "native"] = "inline"
    workers: int = 1  # processes, or the emulator's threads
    timeout: float = 120.0
    max_restarts: int = 0
    trainer_helps: bool = False  # the trainer takes one worker's place, in place of waiting
    may_isolate: bool = False  # copies that cannot be built so get a fresh process each

    def __str__(self) -> str:
        if self.trainer_helps:
            return f"shared by the trainer and {self.workers - 1} worker{'s' * (self.workers > 2)}"
        return {
            "inline": "inline",
            "process": f"in {self.workers} worker process{'es' * (self.workers > 1)}",
            "native": f"native on {self.workers} thread{'s' * (self.workers > 1)}",
        }[self.kind]
