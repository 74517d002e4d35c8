"""Snapshots in memory, and the checkpoints that are made from them.

A run can be saved exactly only between iterations, and an iteration may take minutes or fail
half-way. So a recent snapshot is always at hand, to be written when there is no time to finish.
"""

import io
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from stable_baselines3.common.buffers import ReplayBuffer

from rlx.algorithms.agent import Agent
from rlx.algorithms.buffers import replay
from rlx.algorithms.sb3.weights import (
    Weights,
    are_finite,
    copy_algorithm_state,
    copy_weights,
    save_policy,
)
from rlx.errors import DivergedError
from rlx.runs import checkpoints
from rlx.runs.checkpoints import last_row_of, write_segment
from rlx.runs.logs import Evaluation, log_name
from rlx.runs.record import FinishReason
from rlx.system.files import sync_to_disk
from rlx.training.context import RankContext
from rlx.training.envs import Envs
from rlx.training.metrics import Metrics
from rlx.training.resume import Resume

# Snapshots take this share of the training time, but come at least every ten seconds.
_TIME_SHARE, _MAX_GAP_SECONDS = 0.001, 10.0
# A slow snapshot, such as one that copies a whole buffer, takes at most this larger share.
_SLOW_SECONDS, _SLOW_TIME_SHARE = 0.2, 0.02
# Replay rows go to disk in segments of about this size, so that little is left to write at a stop.
_SEGMENT_BYTES = 32 << 20


class Stateful(Protocol):
    """A part of the trainer whose state goes into checkpoints."""

    def state_dict(self) -> Any:
        """Return a copy of the state."""


@dataclass(frozen=True)
class _Snapshot:
    step: int
    weights: Weights
    state: dict[str, Any]  # the contents of state.RANK.pt
    log_sizes: dict[Path, int]
    algorithm_state: bytes | None
    env_state: bytes | None


class Checkpointer:
    """Takes one rank's snapshots, and writes its part of each checkpoint."""

    def __init__(
        self,
        context: RankContext,
        agent: Agent,
        envs: Envs,
        metrics: Metrics,
        states: Mapping[str, Stateful],
        evaluations: Sequence[Evaluation],
        resume: Resume | None,
    ) -> None:
        """`states` are saved under their keys, in their order. `evaluations` is a live list."""
        self._context, self._agent, self._envs, self._metrics = context, agent, envs, metrics
        self._states, self._evaluations = states, evaluations
        manifest = resume.checkpoint.manifest() if resume else {"logs": {}, "replay": {}}
        # The resume has reported what was lost of these logs, so it must not be reported again.
        self._earlier_logs: dict[str, int] = {
            name: min(size, path.stat().st_size)
            for name, size in manifest["logs"].items()
            if (path := context.run.path / name).exists()
        }
        rows = resume.replay_rows_on_disk if resume else 0
        self._replay = _ReplayWriter(context, agent, envs, manifest["replay"] if rows else {}, rows)
        self._snapshot: _Snapshot | None = None
        self._next_snapshot_time, self._is_slow = 0.0, False
        self._first_step = envs.global_step
        self._saved_step = resume.checkpoint.step if resume else None
        self._saved_time = context.elapsed
        self.holds_update = False  # whether a snapshot has been taken after a gradient step

    @property
    def next_snapshot_step(self) -> int:
        """The step at which this process's progress has doubled since the last snapshot.

        Early in a run, snapshots by the clock alone would miss most of the progress.
        """
        if self._is_slow:
            return self._context.config.total_timesteps
        return 2 * self._snapshot.step - self._first_step + 1 if self._snapshot else 0

    def is_snapshot_due(self) -> bool:
        """Return whether enough steps or time have passed since the last snapshot."""
        has_steps = self._envs.global_step >= self.next_snapshot_step
        return has_steps or time.monotonic() >= self._next_snapshot_time

    def is_checkpoint_due(self) -> bool:
        """Return whether `checkpoint.every` steps or `checkpoint.minutes` have passed."""
        settings = self._context.config.checkpoint
        if self._saved_step is None and self._context.config.demos.source:
            return True  # The clone is saved at once, so that no resume needs its source.
        if not settings.every:
            return False
        if self._envs.global_step // settings.every > (self._saved_step or 0) // settings.every:
            return True
        return 0 < settings.minutes * 60 < self._context.elapsed - self._saved_time

    def take_snapshot(self) -> None:
        """Copy the state of training to host memory. Raise DivergedError if it is not finite."""
        context, start = self._context, time.monotonic()
        with context.stop.uninterrupted(), context.stopwatch.timing("saving"):
            self._snapshot = self._copy_state()
            self.holds_update |= self._agent.has_updated
            seconds = time.monotonic() - start
            self._is_slow = seconds > _SLOW_SECONDS
            gap = max(min(seconds / _TIME_SHARE, _MAX_GAP_SECONDS), seconds / _SLOW_TIME_SHARE)
            self._next_snapshot_time = time.monotonic() + gap
            if self._replay.unwritten_bytes() > _SEGMENT_BYTES:
                self._replay.write()
                self._prune()

    def save(self, finish_reason: FinishReason | None) -> None:
        """Make a checkpoint from the snapshot just taken. All ranks call this together."""
        context, group = self._context, self._agent.group
        with context.stop.uninterrupted():
            with context.stopwatch.timing("saving"):
                self._write_part(finish_reason)
            group.barrier()
            if group.rank == 0:
                with context.stopwatch.timing("saving"):
                    checkpoints.commit_staged(context.run)
                    self._prune()

    def save_last_snapshot(self, finish_reason: FinishReason | None) -> None:
        """Write this rank's part of a checkpoint, which the run's launcher will commit.

        This rewinds the agent, so training cannot go on afterwards.
        """
        if self._snapshot is not None and self._snapshot.step != self._saved_step:
            # model.zip and vecnormalize.pkl take their counters and statistics from the model.
            self._agent.load_state_dict(self._snapshot.state["trainer"]["agent"])
            self._write_part(finish_reason)

    def _copy_state(self) -> _Snapshot:
        model, envs = self._agent.model, self._envs
        weights = copy_weights(model)
        if not are_finite(weights):
            raise DivergedError("some weights are NaN or infinite")
        # Values recorded before a checkpoint must be within the log sizes that it stores.
        self._metrics.update_logger.send()
        parts = {name: part.state_dict() for name, part in self._states.items()}
        state = {
            "trainer": {"global_step": envs.global_step, **parts},
            "elapsed": self._context.elapsed,
            "time_spent": self._context.time_spent(),
            **self._replay.snapshot(),
        }
        return _Snapshot(
            step=envs.global_step,
            weights=weights,
            state=state,
            algorithm_state=copy_algorithm_state(model),
            env_state=envs.env_state(),
            log_sizes=envs.log_sizes() | self._metrics.log_sizes(),
        )

    def _write_part(self, finish_reason: FinishReason | None) -> None:
        snapshot, run, group = self._snapshot, self._context.run, self._agent.group
        assert snapshot is not None
        if snapshot.step == self._saved_step:
            return
        staging = checkpoints.staged(run, snapshot.step)
        staging.path.mkdir(parents=True, exist_ok=True)
        self._replay.write()
        # Save to memory first, because torch reports a full disk without naming the cause.
        # torch's default protocol writes bytes, such as the journal's, as text.
        torch.save(snapshot.state, state := io.BytesIO(), pickle_protocol=4)
        staging.state(group.rank).write_bytes(state.getbuffer())
        files = [staging.state(group.rank)]
        if group.rank == 0:
            model, weights = self._agent.model, snapshot.weights
            save_policy(model, staging, weights, snapshot.algorithm_state, snapshot.env_state)
            files += staging.policy_files()
        for path in snapshot.log_sizes:
            sync_to_disk(path)
        logs = {log_name(run, path): size for path, size in snapshot.log_sizes.items()}
        checkpoints.finish_part(
            staging,
            group.rank,
            files,
            ranks=group.size,
            elapsed=snapshot.state["elapsed"],
            logs=self._earlier_logs | logs,
            replay=self._replay.segments,
            evaluations=[vars(e) for e in self._evaluations if e.step <= snapshot.step],
            finish_reason=str(finish_reason) if finish_reason else None,
        )
        self._saved_step, self._saved_time = snapshot.step, self._context.elapsed

    def _prune(self) -> None:
        keep = self._context.config.checkpoint.keep
        checkpoints.prune(self._context.run, keep, self._replay.segments)


class _ReplayWriter:
    """Saves a replay buffer incrementally: each row is copied once, and written once."""

    def __init__(
        self, context: RankContext, agent: Agent, envs: Envs, segments: dict[str, int], rows: int
    ) -> None:
        self._context, self._agent, self._envs = context, agent, envs
        self._buffer = agent.replay_buffer
        self._layout = {} if self._buffer is None else replay.layout(self._buffer)
        self.segments = segments  # the checksum of each file that holds rows of the buffer
        self._unwritten: list[replay.Rows] = []
        self._copied_rows, self._copied_at_step = rows, envs.global_step

    def snapshot(self) -> dict[str, Any]:
        """Copy the buffer's new rows, and return the rest of its state."""
        if (buffer := self._agent.replay_buffer) is None:
            return {}
        layout = replay.layout(buffer)
        if buffer is not self._buffer or layout != self._layout:
            # A callback has replaced or reshaped the buffer, so all rows are copied anew.
            self._buffer, self._layout = buffer, layout
            self._unwritten, self.segments = [], {}
            self._copied_rows, self._copied_at_step = 0, self._envs.global_step
        state = {"replay": replay.copy_rest(buffer), "replay_layout": layout}
        self._copy_new_rows(buffer)
        # User code may rewrite rows that are saved already, which a resume then detects.
        check = {"replay_checksum": replay.checksum(buffer)} if self._context.has_user_code else {}
        return {**state, "replay_rows": self._copied_rows, **check}

    def unwritten_bytes(self) -> int:
        """Return the size of the rows that are copied and not yet on disk."""
        return sum(array.nbytes for rows in self._unwritten for array in rows.arrays.values())

    def write(self) -> None:
        """Write the copied rows to a new segment."""
        if self._unwritten:
            pieces = [tuple(rows) for rows in self._unwritten]
            self.segments |= write_segment(self._context.run, self._copied_rows, pieces)
            self._unwritten = []

    def _copy_new_rows(self, buffer: ReplayBuffer) -> None:
        step, n_envs = self._envs.global_step, self._context.config.n_envs
        expected = self._copied_rows + (step - self._copied_at_step) // n_envs
        total = replay.rows_added(buffer, self._copied_rows, expected)
        self._copied_at_step = step
        if total > self._copied_rows:
            self._unwritten.append(replay.copy_rows(buffer, self._copied_rows, total))
            self._copied_rows = total
        # Forget the rows that the buffer has overwritten.
        oldest = total - replay.capacity(buffer)
        self._unwritten = [rows for rows in self._unwritten if rows.last > oldest]
        self.segments = {
            name: checksum for name, checksum in self.segments.items() if last_row_of(name) > oldest
        }
