"""Showing how far a run has got: on the console, and in run.json."""

import logging
import sys
import time
from collections import deque
from typing import TYPE_CHECKING

from tqdm import tqdm

from rlx.runs.recent import Recent
from rlx.runs.record import update_record
from rlx.system.console import NOTEBOOK_COLUMNS, in_notebook
from rlx.training.hooks.base import Hook

if TYPE_CHECKING:
    from rlx.training.trainer import Trainer

_RECORD_SECONDS = 2.0
# Lines come quickly at first, to show that the job is alive, and then once a minute.
_FIRST_LINE_SECONDS = 5.0
_LONGEST_GAP_SECONDS = 60.0
_BAR = "{percentage:3.0f}%|{bar}| {desc}"

log = logging.getLogger(__name__)


class ProgressHook(Hook):
    """Pools the latest episodes of all ranks, and reports them twice a second."""

    def __init__(self, trainer: "Trainer") -> None:
        super().__init__(trainer)
        context = self.context
        self._next_record = 0.0
        self._display = _Display(
            context.config.total_timesteps,
            trainer.steps,
            context.elapsed,
            may_draw_bar=context.owns_terminal,
        )

    def on_tick(self) -> None:
        context, steps, recent = self.context, self.trainer.steps, self.trainer.pooled_recent()
        elapsed = context.elapsed
        self._display.show(steps, elapsed, recent)
        if time.monotonic() >= self._next_record:
            self._next_record = time.monotonic() + _RECORD_SECONDS
            update_record(
                context.run,
                timesteps=steps,
                elapsed=elapsed,
                episodes=recent.episodes,
                score=recent.score,
                success_rate=recent.success_rate,
            )

    def close(self) -> None:
        self._display.close()


class _Display:
    """A progress bar on a terminal or in a notebook; plain lines anywhere else."""

    def __init__(self, total: int, steps: int, elapsed: float, *, may_draw_bar: bool) -> None:
        self._total, self._started = total, elapsed
        # A minute of samples smooths over the pauses for updates.
        self._samples = deque([(elapsed, steps)], maxlen=120)
        self._next_line = elapsed + _FIRST_LINE_SECONDS
        self._bar = None
        if may_draw_bar and (sys.stderr.isatty() or in_notebook()):
            width = NOTEBOOK_COLUMNS if in_notebook() else None
            self._bar = tqdm(
                total=total, bar_format=_BAR, ncols=width, dynamic_ncols=not width, leave=False
            )

    @property
    def steps_per_second(self) -> float:
        (first_time, first_steps), (last_time, last_steps) = self._samples[0], self._samples[-1]
        return (last_steps - first_steps) / max(last_time - first_time, 1e-9)

    def show(self, steps: int, elapsed: float, recent: Recent) -> None:
        self._samples.append((elapsed, steps))
        rate = self.steps_per_second
        left = tqdm.format_interval(max(self._total - steps, 0) / rate) if rate else "?"
        score = "no episode yet" if recent.score is None else f"score {recent.score:.2f}"
        if recent.success_rate is not None:
            score += f", success {recent.success_rate:.0%}"
        text = f"{steps:,}/{self._total:,} steps, {rate:,.0f} steps/s, ETA {left}, {score}"
        if self._bar is not None:
            self._bar.n = min(steps, self._total)
            self._bar.set_description_str(text)
        if elapsed >= self._next_line:
            self._next_line = elapsed + min(elapsed - self._started, _LONGEST_GAP_SECONDS)
            log.info("%s", text, extra={"file_only": self._bar is not None})

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
