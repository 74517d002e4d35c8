"""Finishing a run before its budget."""

from typing import TYPE_CHECKING

from rlx.runs.record import read_record
from rlx.training.hooks.base import Hook

if TYPE_CHECKING:
    from rlx.training.trainer import Trainer


class StoppingHook(Hook):
    """Finishes the run when `stop.score`, `stop.patience` or `stop.minutes` is met."""

    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        # What a fork's parent scored under other settings says nothing about the fork.
        parent = read_record(self.context.run).parent
        self._since = parent.step if parent and parent.changed else -1

    def is_due(self) -> bool:
        return not self.trainer.finished and self._reason() is not None

    def run(self) -> None:
        self.trainer.finish_reason = self._reason()

    def _reason(self) -> str | None:
        stop = self.context.config.stop
        if stop.minutes is not None and self.context.elapsed >= 60 * stop.minutes:
            return f"it had trained for stop.minutes={stop.minutes:g}"
        scores = [each.mean for each in self.trainer.evaluations if each.step > self._since]
        if scores and stop.score is not None and scores[-1] >= stop.score:
            return f"its evaluation of {scores[-1]:.2f} reached stop.score={stop.score:g}"
        if (
            scores
            and stop.patience
            and len(scores) - 1 - scores.index(max(scores)) >= stop.patience
        ):
            return f"stop.patience={stop.patience} evaluations did not beat {max(scores):.2f}"
        return None
