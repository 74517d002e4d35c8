"""Recording videos of the policy while it trains."""

import logging
from typing import TYPE_CHECKING

from rlx.evaluation.video.background import VideoQueue
from rlx.training.hooks.base import Hook

if TYPE_CHECKING:
    from rlx.training.trainer import Trainer

log = logging.getLogger(__name__)


class VideoHook(Hook):
    """Has a video recorded in the background every `video.every` steps and at the end."""

    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        self.every = self.context.config.video.every
        self._last, self._queued = trainer.steps, -1
        self._queue = VideoQueue(self.context.run, self.context.config)

    def is_due(self) -> bool:
        if self.trainer.finished:
            step, file_format = self.trainer.steps, self.context.config.video.format
            return step != self._queued and not self.context.run.video(step, file_format).exists()
        return self.has_passed_interval(self._last)

    def run(self) -> None:
        self._last = self._queued = self.trainer.steps
        with self.context.stopwatch.timing("saving"):
            trainer = self.trainer
            if trainer.finished and not trainer.has_user_code:
                trainer.close_environments()  # the simulator may allow one copy at a time
            self._queue.add(trainer.model, trainer.env_state(), self._last, final=trainer.finished)

    def on_finish(self) -> None:
        log.info("Recording a video of the final policy.")
        with self.context.heartbeat.stalls.paused():
            self._queue.wait()

    def close(self) -> None:
        self._queue.cancel()
