"""Hooks: the work that the main rank does between iterations, while the other ranks wait."""

import logging
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from tqdm import tqdm

from rlx.algorithms.agent import Agent
from rlx.evaluation.recording import VideoQueue
from rlx.runs.logs import Evaluation, Recent
from rlx.runs.record import FinishCause, FinishReason
from rlx.system.console import NOTEBOOK_COLUMNS, in_notebook
from rlx.training.context import RankContext
from rlx.training.envs import Envs
from rlx.training.metrics import Metrics

log = logging.getLogger(__name__)


class Progress(NamedTuple):
    """What the trainer tells a hook."""

    global_step: int
    is_finished: bool  # nothing is left to train
    is_ending: bool  # the run is finished, or is about to pause


class Decision(NamedTuple):
    """What a hook asks of the trainer."""

    save_checkpoint: bool = False
    finish: FinishReason | None = None


class Hook:
    """The base class of hooks. Each method does nothing by default."""

    # The trainer asks `is_due` as soon as the step count passes a multiple of this, unless it is 0.
    every = 0

    def is_due(self, progress: Progress) -> bool:
        """Return whether `run` is to be called now. This is asked often, so it must be quick."""
        return False

    def run(self, progress: Progress) -> Decision:
        """Do the hook's work."""
        return Decision()

    def on_tick(self) -> None:
        """Called twice a second from a background thread, however long an iteration takes."""

    def on_finish(self) -> None:
        """Called after the final checkpoint of a run that has finished."""

    def close(self) -> None:
        """Release what the hook holds, however training ended."""

    def has_passed_interval(self, last_step: int, global_step: int) -> bool:
        """Return whether a multiple of `every` has come since `last_step`."""
        return self.every > 0 and global_step // self.every > last_step // self.every


class StoppingHook(Hook):
    """Finishes the run when `stop.score`, `stop.patience` or `stop.minutes` is met."""

    def __init__(self, context: RankContext, evaluations: Sequence[Evaluation]) -> None:
        self._context, self._evaluations = context, evaluations
        # What a fork's parent scored under other settings says nothing about the fork.
        parent = context.run.record.parent
        self._ignored_up_to = parent.step if parent and parent.changed else -1

    def is_due(self, progress: Progress) -> bool:
        return not progress.is_finished and self._reason() is not None

    def run(self, progress: Progress) -> Decision:
        return Decision(finish=self._reason())

    def _reason(self) -> FinishReason | None:
        stop = self._context.config.stop
        if stop.minutes is not None and self._context.elapsed >= 60 * stop.minutes:
            return FinishReason(FinishCause.MINUTES, limit=stop.minutes)
        scores = [e.mean for e in self._evaluations if e.step > self._ignored_up_to]
        if not scores:
            return None
        if stop.score is not None and scores[-1] >= stop.score:
            return FinishReason(FinishCause.SCORE, limit=stop.score, score=scores[-1])
        evaluations_since_best = len(scores) - 1 - scores.index(max(scores))
        if stop.patience and evaluations_since_best >= stop.patience:
            return FinishReason(FinishCause.PATIENCE, limit=stop.patience, score=max(scores))
        return None


class ProgressHook(Hook):
    """Shows how far the run has got, on the console and in run.json.

    A terminal or a notebook gets a progress bar. Anything else gets plain lines, which come quickly
    at first, to show that the job is alive, and then once a minute.
    """

    _RECORD_SECONDS = 2.0
    _FIRST_LINE_SECONDS = 5.0
    _MAX_LINE_GAP_SECONDS = 60.0

    def __init__(self, context: RankContext, envs: Envs, metrics: Metrics) -> None:
        self._context, self._envs, self._metrics = context, envs, metrics
        self._total = context.config.total_timesteps
        self._start_time = context.elapsed
        # A minute of (time, step) samples smooths the speed over the pauses for updates.
        self._samples = deque([(self._start_time, envs.global_step)], maxlen=120)
        self._next_line_time = self._start_time + self._FIRST_LINE_SECONDS
        self._next_record_time = 0.0
        self._bar = None
        if context.owns_terminal and (sys.stderr.isatty() or in_notebook()):
            width = NOTEBOOK_COLUMNS if in_notebook() else None
            self._bar = tqdm(
                total=self._total,
                bar_format="{percentage:3.0f}%|{bar}| {desc}",
                ncols=width,
                dynamic_ncols=not width,
                leave=False,
            )

    def on_tick(self) -> None:
        step, recent = self._envs.global_step, self._metrics.recent_episodes()
        elapsed = self._context.elapsed
        self._show(step, elapsed, recent)
        if time.monotonic() >= self._next_record_time:
            self._next_record_time = time.monotonic() + self._RECORD_SECONDS
            self._context.run.update(
                timesteps=step,
                elapsed=elapsed,
                episodes=recent.episodes,
                score=recent.score,
                success_rate=recent.success_rate,
            )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _show(self, step: int, elapsed: float, recent: Recent) -> None:
        self._samples.append((elapsed, step))
        first_time, first_step = self._samples[0]
        speed = (step - first_step) / max(elapsed - first_time, 1e-9)
        eta = tqdm.format_interval(max(self._total - step, 0) / speed) if speed else "?"
        score = "no episode yet" if recent.score is None else f"score {recent.score:.2f}"
        if recent.success_rate is not None:
            score += f", success {recent.success_rate:.0%}"
        text = f"{step:,}/{self._total:,} steps, {speed:,.0f} steps/s, ETA {eta}, {score}"
        if self._bar is not None:
            self._bar.n = min(step, self._total)
            self._bar.set_description_str(text)
        if elapsed >= self._next_line_time:
            gap = min(elapsed - self._start_time, self._MAX_LINE_GAP_SECONDS)
            self._next_line_time = elapsed + gap
            log.info("%s", text, extra={"file_only": self._bar is not None})


class VideoHook(Hook):
    """Has a video recorded in the background every `video.every` steps, and at the end."""

    def __init__(self, context: RankContext, agent: Agent, envs: Envs) -> None:
        self._context, self._agent, self._envs = context, agent, envs
        self.every = context.config.video.every
        self._last_step, self._queued_step = envs.global_step, -1
        self._queue = VideoQueue(context.run, context.config)

    def is_due(self, progress: Progress) -> bool:
        step = progress.global_step
        if progress.is_finished:
            path = self._context.run.video(step, self._context.config.video.format)
            return step != self._queued_step and not path.exists()
        return self.has_passed_interval(self._last_step, step)

    def run(self, progress: Progress) -> Decision:
        step = self._last_step = self._queued_step = progress.global_step
        with self._context.stopwatch.timing("saving"):
            if progress.is_finished and not self._context.has_user_code:
                self._envs.close_early()  # The simulator may allow one copy at a time.
            env_state = self._envs.env_state()
            self._queue.add(self._agent.model, env_state, step, final=progress.is_finished)
        return Decision()

    def on_finish(self) -> None:
        log.info("Recording a video of the final policy.")
        with self._context.heartbeat.stalls.paused():
            self._queue.wait()

    def close(self) -> None:
        self._queue.cancel()
