"""The training loop, and the order of what happens between its iterations."""

import contextlib
import functools
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rlx.algorithms.rng import preserved_rng
from rlx.algorithms.sb3.weights import are_finite, copy_weights
from rlx.distributed.group import PeerLost, ProcessGroup
from rlx.errors import DivergedError, RlxError
from rlx.runs.checkpoints import Checkpoint, list_checkpoints
from rlx.runs.evaluations import read_evaluations
from rlx.runs.ranks import read_heartbeats
from rlx.runs.recent import Recent, pooled, read_recent
from rlx.runs.record import read_record, update_record
from rlx.system.signals import Abandoned
from rlx.training.checkpointer import Checkpointer
from rlx.training.context import RankContext
from rlx.training.hooks.base import Hook
from rlx.training.hooks.diagnosis import DiagnosisHook
from rlx.training.hooks.evaluation import EvaluationHook
from rlx.training.hooks.progress import ProgressHook
from rlx.training.hooks.stopping import StoppingHook
from rlx.training.hooks.video import VideoHook
from rlx.training.loggers.metrics import MetricsLogger, open_loggers, rollout_scalars

# After a stop signal an iteration has this long to end; then the last snapshot is saved instead.
_GRACE_SECONDS = 3.0
_TRAINING = "first update done"

log = logging.getLogger(__name__)


class Trainer(ABC):
    """Trains one process's model from the run's newest checkpoint to its end, or to a stop.

    A subclass says where updates come from: its own environments, or workers' gradients.
    """

    model: Any
    metrics: MetricsLogger  # the whole run's, which only the leading process has
    steps: int  # those of the whole run

    def __init__(self, context: RankContext, strategy: ProcessGroup) -> None:
        self.context, self.strategy = context, strategy
        self.resources = contextlib.ExitStack()
        # The run has been rewound to this checkpoint.
        self.resumed: Checkpoint | None = next(reversed(list_checkpoints(context.run)), None)
        self.evaluations = read_evaluations(context.run)
        self.hooks: list[Hook] = []
        self.wants_checkpoint = False
        self.last_step = 0  # where training ended, before any return to a snapshot
        self.leads = strategy.rank == 0
        record = read_record(context.run)
        self.earlier = (
            read_recent(context.run, record.scored_after) if self.leads else Recent(0, [])
        )
        self.finish_reason: str | None = None  # set, it finishes the run before its budget
        self.is_stopped = False
        self.end_step = record.pause_at or context.config.total_timesteps
        self.has_user_code = False
        self.has_learnt = self.resumed is not None
        self.replay_rows: int | None = None  # how many of the buffer's rows are on disk already

    @property
    def finished(self) -> bool:
        """Whether there is nothing left to train."""
        return self.steps >= self.context.config.total_timesteps or bool(self.finish_reason)

    @property
    def is_ending(self) -> bool:
        """Whether the run has finished, or has come to the step at which it is to pause."""
        return self.finished or self.steps >= self.end_step

    def train(self) -> bool:
        """Train, and return whether the run finished or paused, and was not stopped.

        Faults are raised. However it ends, the last snapshot is left for the leader to commit.
        """
        stop, has_ended = self.context.stop, False
        with preserved_rng(), self.resources:
            with (
                self._saving_last_snapshot(),
                contextlib.suppress(Abandoned),
                stop.abandon_after(_GRACE_SECONDS),
            ):
                self.set_up()
                has_ended = self.run_loop()
            with contextlib.suppress(Abandoned), stop.abandon_after(0.0):
                for hook in self.hooks if has_ended and self.finished else []:
                    hook.on_finish()
        return has_ended

    def run_loop(self) -> bool:
        """Alternate iterations with hooks and checkpoints. Returns whether no stop came."""
        while self.between_iterations():
            self.advance(min(self._next_milestone(), self.checkpointer.next_snapshot_step))
        return not self.is_stopped

    def between_iterations(self) -> bool:
        """Run the hooks that are due, then save. Returns whether another iteration follows."""
        checkpointer = self.checkpointer
        self.is_stopped, hooks_due, saving, copying = self.strategy.any(
            self.context.stop.signal is not None,
            any(hook.is_due() for hook in self.hooks),
            checkpointer.checkpoint_is_due(),
            checkpointer.snapshot_is_due(),
        )
        if hooks_due and not self.is_stopped and not self.finished:
            saving = self._run_hooks() or saving
        if self.finished and not self.is_stopped:
            self.end_training()
            self.flush_metrics()
            self._run_hooks()
        ending = self.is_ending or self.is_stopped
        if ending:
            self.flush_metrics()
        if ending or saving or copying:
            checkpointer.take_snapshot()
        if ending or saving:
            checkpointer.save()
        if checkpointer.has_progress and self.context.heartbeat.message.stage != _TRAINING:
            self.context.heartbeat.set_stage(_TRAINING)
        return not ending

    @functools.cached_property
    def checkpointer(self) -> Checkpointer:
        """Made when the loop starts, since there is nothing to save before."""
        return Checkpointer(self)

    @abstractmethod
    def set_up(self) -> None:
        """Build the model, and put it where `self.resumed` left off."""

    @abstractmethod
    def advance(self, next_due: int) -> None:
        """Make one iteration. A few short ones may follow it, until step `next_due` is reached."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """A copy of all but the weights and the replay buffer."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Put back the model's side of what `state_dict` took."""

    @abstractmethod
    def env_state(self) -> bytes | None:
        """The state of an environment and its wrappers, on which the policy's actions depend."""

    def end_training(self) -> None:  # noqa: B027
        """Called once the last iteration is over, before the final evaluation and checkpoint."""

    def close_environments(self) -> bool:
        """Close the environments of a run that has finished. Returns whether there were any."""
        return False

    def log_sizes(self) -> dict[Path, int]:
        """The size that each of this process's logs has reached."""
        return self.metrics.log_sizes() if self.leads else {}

    def flush_metrics(self) -> None:
        """Log the current step's metrics, if they are not logged yet."""
        if self.leads:
            self.metrics.write()

    def pooled_recent(self) -> Recent:
        """The latest episodes of all ranks, as their heartbeats give them."""
        context, own = self.context, self.context.heartbeat.message
        others = read_heartbeats(context.run) if context.config.hardware.world_size > 1 else {}
        heartbeats = (others | {own.rank: own}).values()
        return pooled([self.earlier, *(Recent(each.episodes, each.recent) for each in heartbeats)])

    def start_reporting(self, metrics: MetricsLogger | None = None) -> None:
        """Start the leading process's hooks, and its pooled metrics unless they are given."""
        config, heartbeat = self.context.config, self.context.heartbeat
        if metrics is None:
            metrics = MetricsLogger(
                open_loggers(self.context.run, self.resumed.step if self.resumed else 0),
                lambda: self.steps,
                lambda: rollout_scalars(self.pooled_recent()),
                config.total_timesteps,
            )
            self.resources.callback(metrics.close)
            heartbeat.each_tick(metrics.write_if_due)
        self.metrics = metrics
        self.hooks = [ProgressHook(self), EvaluationHook(self)]
        if config.video.every:
            self.hooks.append(VideoHook(self))
        self.hooks += [StoppingHook(self), DiagnosisHook(self)]
        for hook in self.hooks:
            self.resources.callback(hook.close)
            heartbeat.each_tick(hook.on_tick)

    @property
    def _has_started(self) -> bool:
        return "checkpointer" in vars(self)

    def _run_hooks(self) -> bool:
        """Returns whether one of them wants a checkpoint."""
        # A hook can be long, and a stop does not wait for it.
        self.checkpointer.take_snapshot()
        self.wants_checkpoint = False
        for hook in self.hooks:
            if hook.is_due():
                hook.run()
        saving, finishing = self.strategy.any(self.wants_checkpoint, bool(self.finish_reason))
        if finishing and not self.leads:
            self.finish_reason = "rank 0 said so"
        return saving

    def _next_milestone(self) -> int:
        """The next step at which the run ends, or the interval of checkpoints or of a hook does."""
        config = self.context.config
        intervals = config.checkpoint.every, *(hook.every for hook in self.hooks)
        ends = [(self.steps // every + 1) * every for every in intervals if every]
        return min([config.total_timesteps, self.end_step, *ends])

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
            if self._has_started:
                self.last_step = self.steps
                self.checkpointer.save_last_snapshot()
            if self.hooks:
                self._report_end()

    def _has_non_finite_weights(self) -> bool:
        try:
            return self._has_started and not are_finite(copy_weights(self.model))
        except RuntimeError:  # After a GPU's fault, nothing can be read from it.
            return False

    def _report_end(self) -> None:
        spent = self.context.time_spent()
        update_record(self.context.run, time_spent=spent, finish_reason=self.finish_reason)
        if (device := self.model.device).type == "cuda":
            log.info("Peak GPU memory: %.0f MB", torch.cuda.max_memory_allocated(device) / 1e6)
