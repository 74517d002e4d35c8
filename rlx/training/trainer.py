"""The training loop."""

import contextlib
import logging
import math
import time
from collections.abc import Iterator, Sequence

import torch

from rlx.algorithms.agent import Agent
from rlx.algorithms.sb3.weights import are_finite, copy_weights
from rlx.distributed.group import PeerLost
from rlx.errors import DivergedError, RlxError
from rlx.runs.ranks import Stage
from rlx.runs.record import FinishCause, FinishReason
from rlx.system.signals import Abandoned
from rlx.training.checkpointer import Checkpointer
from rlx.training.context import RankContext
from rlx.training.hooks import Hook, Progress
from rlx.training.metrics import Metrics, check_losses
from rlx.training.strategies import Strategy
from rlx.training.user_code import UserCode

# After a stop signal an iteration has this long to end. Then the last snapshot is saved instead.
STOP_GRACE_SECONDS = 3.0

log = logging.getLogger(__name__)


class Trainer:
    """Trains an agent until the run finishes, pauses or is stopped.

    Each rank has one trainer. It alternates iterations, in which the strategy collects experience
    and updates the agent, with hooks and checkpoints. `build_trainer` makes its parts.
    """

    def __init__(
        self,
        context: RankContext,
        agent: Agent,
        strategy: Strategy,
        metrics: Metrics,
        checkpointer: Checkpointer | None,
        hooks: Sequence[Hook] = (),
        user_code: UserCode | None = None,
    ) -> None:
        """Only the main rank has hooks. A parameter server's workers have no checkpointer."""
        self.context = context
        self.agent = agent
        self.strategy = strategy
        self.metrics = metrics
        self.checkpointer = checkpointer
        self.hooks = hooks
        self.user_code = user_code
        self.finish_reason: FinishReason | None = None  # why the run finished before its budget
        self._is_stopped = False
        self._first_step = self.global_step
        # A worker has no budget of its own: it trains until its server tells it to finish.
        self._budget = math.inf if context.is_worker else context.config.total_timesteps
        self._end_step = math.inf if context.is_worker else context.end_step

    @property
    def global_step(self) -> int:
        """The steps of the whole run, over all ranks and resumes."""
        return self.strategy.envs.global_step

    def train(self) -> bool:
        """Return True if training finished or paused, and False if a signal stopped it.

        However training ends, even by an error, its last snapshot is saved.
        """
        stop, has_ended = self.context.stop, False
        with (
            self._saving_last_snapshot(),
            contextlib.suppress(Abandoned),
            stop.abandon_after(STOP_GRACE_SECONDS),
        ):
            if self.user_code and self.user_code.has_own_learn:
                self._run_own_learn(self.user_code)
            else:
                while self._between_iterations():
                    self._iterate(until_step=self._next_milestone())
            has_ended = not self._is_stopped
        if has_ended and self._progress().is_finished:
            with contextlib.suppress(Abandoned), stop.abandon_after(0.0):
                for hook in self.hooks:
                    hook.on_finish()
        return has_ended

    def _iterate(self, until_step: float) -> None:
        """Collect and update, once or several times.

        An iteration can be over in a millisecond, so as little as possible is done between two.
        """
        strategy, envs, stop = self.strategy, self.strategy.envs, self.context.stop
        model, now = self.agent.model, time.perf_counter
        start = updated = now()
        deadline, seconds_updating = start + strategy.burst_seconds, 0.0
        waited_before = self.context.waits.seconds
        while True:
            should_update = strategy.collect()
            collected = now()
            if should_update:
                strategy.update()
            updated = now()
            seconds_updating += updated - collected
            check_losses(model.logger)  # User code may have given the model another logger.
            if not should_update:
                self.finish_reason = self._why_collecting_stopped()
                break
            if envs.global_step >= until_step or updated > deadline or stop.signal:
                break
        waited = self.context.waits.seconds - waited_before
        envs.record_time(self.context.stopwatch, updated - start - seconds_updating)
        self.context.stopwatch.seconds["learning"] += seconds_updating - waited
        self.metrics.write_if_due()

    def _between_iterations(self) -> bool:
        """Run the hooks that are due, then save. Return True if another iteration follows."""
        checkpointer, progress = self.checkpointer, self._progress()
        # All ranks must act alike, so each does what any of them finds due.
        self._is_stopped, hooks_due, checkpoint_due, snapshot_due = self.agent.group.any(
            self.context.stop.signal is not None,
            any(hook.is_due(progress) for hook in self.hooks),
            checkpointer is not None and checkpointer.is_checkpoint_due(),
            checkpointer is not None and checkpointer.is_snapshot_due(),
        )
        if hooks_due and not progress.is_finished and not self._is_stopped:
            checkpoint_due |= self._run_hooks()
        if self._progress().is_finished and not self._is_stopped:
            self._finish()
        is_ending = self._progress().is_ending or self._is_stopped
        if is_ending:
            self.metrics.flush()
        if checkpointer and (is_ending or checkpoint_due or snapshot_due):
            checkpointer.take_snapshot()
        if checkpointer and (is_ending or checkpoint_due):
            checkpointer.save(self.finish_reason)
        if self.global_step > self._first_step:
            self.context.heartbeat.set_stage(Stage.TRAINING)
        return not is_ending

    def _run_hooks(self) -> bool:
        """Run the hooks that are due. Return True if one of them asks for a checkpoint."""
        if self.checkpointer:
            # A hook can take long, and a stop does not wait for it.
            self.checkpointer.take_snapshot()
        checkpoint_due = False
        for hook in self.hooks:
            if hook.is_due(progress := self._progress()):
                decision = hook.run(progress)
                checkpoint_due |= decision.save_checkpoint
                self.finish_reason = decision.finish or self.finish_reason
        checkpoint_due, should_finish = self.agent.group.any(
            checkpoint_due, self.finish_reason is not None
        )
        if should_finish and self.finish_reason is None:
            self.finish_reason = FinishReason(FinishCause.MAIN_RANK)
        return checkpoint_due

    def _finish(self) -> None:
        """Do what comes after the last iteration: the last events, and the final evaluation."""
        self.strategy.end_training()
        if self.user_code:
            self.user_code.end_training()
        self.metrics.flush()
        self._run_hooks()

    def _run_own_learn(self, user_code: UserCode) -> None:
        """Train through a subclass's own `learn`, which calls back before each rollout."""

        def before_rollout() -> bool:
            check_losses(self.agent.model.logger)
            self.metrics.update_logger.send_if_due()
            self.strategy.envs.record_time(self.context.stopwatch, seconds_collecting=None)
            return self._between_iterations()

        has_returned = user_code.run_own_learn(before_rollout)
        if has_returned:
            if not self._progress().is_finished:
                self.finish_reason = user_code.finish_early(FinishCause.LEARN_RETURNED)
            before_rollout()

    def _why_collecting_stopped(self) -> FinishReason:
        if self.user_code:
            return self.user_code.finish_early(FinishCause.CALLBACK)
        # Without user code only a worker stops collecting, when its server says so.
        return FinishReason(FinishCause.MAIN_RANK)

    def _progress(self) -> Progress:
        step = self.global_step
        is_finished = step >= self._budget or self.finish_reason is not None
        return Progress(step, is_finished, is_ending=is_finished or step >= self._end_step)

    def _next_milestone(self) -> float:
        """Return the next step at which training ends, or something falls due."""
        intervals = [self.context.config.checkpoint.every, *(hook.every for hook in self.hooks)]
        steps = [(self.global_step // every + 1) * every for every in intervals if every]
        if self.checkpointer:
            steps.append(self.checkpointer.next_snapshot_step)
        return min(self._budget, self._end_step, self.metrics.update_logger.next_step, *steps)

    @contextlib.contextmanager
    def _saving_last_snapshot(self) -> Iterator[None]:
        try:
            yield
        except (RlxError, PeerLost):
            raise
        except Exception as error:
            # torch's distributions refuse NaN before any loss is computed.
            if self._has_non_finite_weights() or "invalid values" in str(error):
                raise DivergedError("the policy's outputs are NaN or infinite") from None
            raise
        finally:
            self.context.heartbeat.end_tasks()
            if self.checkpointer:
                self.checkpointer.save_last_snapshot(self.finish_reason)
            if self.context.is_main_rank:
                self._record_end()

    def _has_non_finite_weights(self) -> bool:
        try:
            return not are_finite(copy_weights(self.agent.model))
        except RuntimeError:  # Nothing can be read from a GPU after a fault.
            return False

    def _record_end(self) -> None:
        reason = str(self.finish_reason) if self.finish_reason else None
        self.context.run.update(time_spent=self.context.time_spent(), finish_reason=reason)
        if (device := self.agent.model.device).type == "cuda":
            log.info("Peak GPU memory: %.0f MB", torch.cuda.max_memory_allocated(device) / 1e6)
