"""What a hook implements."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlx.training.trainer import Trainer


class Hook:
    """Work that the leading process does between iterations, while the other ranks wait."""

    # The trainer asks `is_due` as soon as the step count passes a multiple of this. 0 is never.
    every = 0

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.context = trainer, trainer.context

    def is_due(self) -> bool:
        """Whether `run` is to be called now. This is asked often, so it must be quick."""
        return False

    def run(self) -> None:
        """Do the work. It may set `trainer.wants_checkpoint` or `trainer.finish_reason`."""

    def on_tick(self) -> None:
        """Called twice a second from a background thread, however long an iteration takes."""

    def on_finish(self) -> None:
        """Called after the final checkpoint of a run that has finished."""

    def close(self) -> None:
        """Release what the hook holds, however training ended."""

    def has_passed_interval(self, last: int) -> bool:
        """Whether a multiple of `every` has come since step `last`."""
        return self.every > 0 and self.trainer.steps // self.every > last // self.every
