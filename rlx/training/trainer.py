"""The training loop, and the order of what happens between its iterations."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from rlx.algorithms.rng import preserved_rng
from rlx.algorithms.state import are_finite, copy_weights
from rlx.distributed.strategy import PeerLost, Strategy
from rlx.errors import DivergedError, RlxError
from rlx.runs.checkpoints import Checkpoint, list_checkpoints
from rlx.runs.evaluations import read_evaluations
from rlx.runs.ranks import read_heartbeats
from rlx.runs.recent import Recent, pooled, read_recent
from rlx.runs.record import update_record
from rlx.system.signals import Abandoned
from rlx.training.checkpointer import Checkpointer
from rlx.training.context import RankContext
from rlx.training.hooks.base import Hook
from rlx.training.hooks.evaluation import EvaluationHook
from rlx.training.hooks.progress import ProgressHook
from rlx.training.hooks.video import VideoHook
from rlx.training.loggers.metrics import MetricsLogger, open_loggers, rollout_scalars

# After a stop signal an iteration has this long to end; then the last snapshot is saved instead.
_GRACE_SECONDS = 3.0

log = logging.getLogger(__name__)


class Trainer(ABC):
    """Trains one process's model from the run's newest checkpoint to its end, or to a stop.

    A subclass says where updates come from: its own environments, or workers' gradients.
    """

    model: Any
    metrics: MetricsLogger  # the whole run's, which only the leading process has
    steps: int  # those of the whole run

    def __init__(self, context: RankContext, strategy: Strategy) -> None:
        self.context, self.strategy = context, strategy
        self.resources = contextlib.ExitStack()
        # The run has been rewound to this checkpoint.
        self.resumed: Checkpoint | None = next(reversed(list_checkpoints(context.run)), None)
        self.evaluations = read_evaluations(context.run)
        self.hooks: list[Hook] = []
        self.wants_checkpoint = False
        self.last_step = 0  # where training ended, before any return to a snapshot
        self.leads = strategy.rank == 0
        self.earlier = read_recent(context.run) if self.leads else Recent(0, [])
        self._checkpointer: Checkpointer | None = None

    @property
    def finished(self) -> bool:
        """Whether there is nothing left to train."""
        return self.steps >= self.context.config.total_timesteps

    def train(self) -> bool:
        """Train, and return whether the run finished and was not stopped. Faults are raised.

        However it ends, the last snapshot is left for the run's leader to commit.
        """
        stop, finished = self.context.stop, False
        with preserved_rng(), self.resources:
            with (
                self._saving_last_snapshot(),
                contextlib.suppress(Abandoned),
                stop.abandon_after(_GRACE_SECONDS),
            ):
                self.set_up()
                finished = self.run_loop()
            with contextlib.suppress(Abandoned), stop.abandon_after(0.0):
                for hook in self.hooks if finished else []:
                    hook.on_finish()
        return finished

    def run_loop(self) -> bool:
        """Alternate iterations with hooks and checkpoints. Returns whether the run finished."""
        self._checkpointer = checkpointer = Checkpointer(self)
        first_step, stage = self.steps, None
        while True:
            stopping, hooks_due, saving, copying = self.strategy.any(
                self.context.stop.signal is not None,
                any(hook.is_due() for hook in self.hooks),
                self.finished or checkpointer.checkpoint_is_due(),
                checkpointer.snapshot_is_due(),
            )
            if self.finished or stopping:
                self.flush_metrics()
            if hooks_due and not stopping:
                # A hook can be long, and a stop does not wait for it.
                checkpointer.take_snapshot()
                saving = self._run_hooks() or saving
            if saving or stopping or copying:
                checkpointer.take_snapshot()
            if saving or stopping:
                checkpointer.save()
            if stopping or self.finished:
                return not stopping
            if stage is None and self.steps > first_step:
                self.context.heartbeat.set_stage(stage := "first update done")
            self.advance(min(self._next_milestone(), checkpointer.next_snapshot_step))

    @abstractmethod
    def set_up(self) -> None:
        """Build the model, and put it where `self.resumed` left off."""

    @abstractmethod
    def advance(self, next_due: int) -> None:
        """Make one iteration. A few short ones may follow it, until step `next_due` is reached."""

    @abstractmethod
    def scalars(self) -> dict[str, float]:
        """The metrics of the last update."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """A copy of all but the weights and the replay buffer."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Put back the model's side of what `state_dict` took."""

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
                open_loggers(self.context.run),
                lambda: self.steps,
                lambda: rollout_scalars(self.pooled_recent()) | self.scalars(),
                config.total_timesteps,
            )
            self.resources.callback(metrics.close)
            heartbeat.each_tick(metrics.write_if_due)
        self.metrics = metrics
        self.hooks = [ProgressHook(self), EvaluationHook(self)]
        if config.video.every:
            self.hooks.append(VideoHook(self))
        for hook in self.hooks:
            self.resources.callback(hook.close)
            heartbeat.each_tick(hook.on_tick)

    def _run_hooks(self) -> bool:
        """Returns whether one of them wants a checkpoint."""
        self.wants_checkpoint = False
        for hook in self.hooks:
            if hook.is_due():
                hook.run()
        return self.strategy.any(self.wants_checkpoint)[0]

    def _next_milestone(self) -> int:
        """The next step at which the run ends, or the interval of checkpoints or of a hook does."""
        config = self.context.config
        intervals = config.checkpoint.every, *(hook.every for hook in self.hooks)
        ends = [(self.steps // every + 1) * every for every in intervals if every]
        return min([config.total_timesteps, *ends])

    @contextlib.contextmanager
    def _saving_last_snapshot(self) -> Iterator[None]:
        try:
            yield
        except (RlxError, PeerLost):
            raise
        except Exception as error:
            # torch's distributions refuse NaN before any loss is computed.
            poisoned = self._checkpointer and not are_finite(copy_weights(self.model))
            if poisoned or "invalid values" in str(error):
                raise DivergedError("the policy's outputs are NaN or infinite") from None
            raise
        finally:
            self.context.heartbeat.end_tasks()
            if self._checkpointer:
                self.last_step = self.steps
                self._checkpointer.save_last_snapshot()
            if self.hooks:
                self._report_costs()

    def _report_costs(self) -> None:
        update_record(self.context.run, time_spent=self.context.time_spent())
        if (device := self.model.device).type == "cuda":
            log.info("Peak GPU memory: %.0f MB", torch.cuda.max_memory_allocated(device) / 1e6)
