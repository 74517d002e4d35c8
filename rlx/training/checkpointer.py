"""Snapshots in memory, and checkpoints made of them.

A run can be saved exactly only between iterations, and an iteration may take minutes or fail
half-way. So a recent snapshot is always at hand, to be written when there is no time to finish.
"""

import io
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rlx.algorithms.buffers import replay
from rlx.algorithms.sb3.weights import are_finite, copy_algorithm_state, copy_weights, save_policy
from rlx.errors import DivergedError
from rlx.runs import checkpoints
from rlx.runs.rewind import log_name
from rlx.runs.segments import last_row_of, write_segment
from rlx.system.atomic import sync

if TYPE_CHECKING:
    from rlx.training.trainer import Trainer

_SNAPSHOT_TIME_FRACTION = 0.001
_LONGEST_SNAPSHOT_GAP = 10.0
# A snapshot that takes longer than this, as of a buffer that is copied whole, gets only a share.
_SLOW_SNAPSHOT_SECONDS, _SLOW_SNAPSHOT_FRACTION = 0.2, 0.02
# Replay rows go to disk in pieces of about this size, so that little is left to write at a stop.
_SEGMENT_BYTES = 32 << 20


@dataclass(frozen=True)
class _Snapshot:
    step: int
    weights: dict[str, Any]
    state: dict[str, Any]
    log_sizes: dict[Path, int]
    algorithm_state: bytes | None
    env_state: bytes | None


class Checkpointer:
    """Takes a trainer's snapshots, and writes its part of each checkpoint."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer, self._context, self._strategy = trainer, trainer.context, trainer.strategy
        context, resumed = trainer.context, trainer.resumed
        manifest = resumed.manifest() if resumed else {"logs": {}, "replay": {}}
        # What has been lost of them was reported by the resume, and is not to be reported again.
        self._earlier_logs: dict[str, int] = {
            name: min(size, path.stat().st_size)
            for name, size in manifest["logs"].items()
            if (path := context.run.path / name).exists()
        }
        self._segments: dict[str, int] = manifest["replay"]
        self._buffer = getattr(trainer.model, "replay_buffer", None)
        self._layout = {} if self._buffer is None else replay.layout(self._buffer)
        self._unwritten_rows: list[replay.Rows] = []
        self._copied_rows, self._copied_at = trainer.replay_rows or 0, trainer.steps
        if not trainer.replay_rows:
            self._segments = {}
        self._snapshot: _Snapshot | None = None
        self._next_snapshot, self._is_slow = 0.0, False
        self._saved_step = resumed.step if resumed else None
        self._saved_at = context.elapsed
        self._first_step = trainer.steps

    @property
    def next_snapshot_step(self) -> int:
        """Where the progress has doubled. Early on, time alone would leave most of it out."""
        if self._is_slow:
            return self._context.config.total_timesteps
        return 2 * self._snapshot.step - self._first_step + 1 if self._snapshot else 0

    @property
    def has_progress(self) -> bool:
        """Whether this process has taken any step."""
        return self._trainer.steps > self._first_step

    def snapshot_is_due(self) -> bool:
        """Whether enough steps or time have passed since the last snapshot."""
        steps = self._trainer.steps
        return steps >= self.next_snapshot_step or time.monotonic() >= self._next_snapshot

    def checkpoint_is_due(self) -> bool:
        """Whether `checkpoint.every` or `checkpoint.minutes` has come round."""
        settings = self._context.config.checkpoint
        if not settings.every:
            return False
        if self._trainer.steps // settings.every > (self._saved_step or 0) // settings.every:
            return True
        return 0 < settings.minutes * 60 < self._context.elapsed - self._saved_at

    def take_snapshot(self) -> None:
        """Copy the trainer's state to host memory. Raises if the weights are not finite."""
        start, context, trainer = time.monotonic(), self._context, self._trainer
        with context.stop.uninterrupted(), context.stopwatch.timing("saving"):
            weights = copy_weights(trainer.model)
            if not are_finite(weights):
                raise DivergedError("some weights are NaN or infinite")
            state = {
                "trainee": trainer.state_dict(),
                "elapsed": context.elapsed,
                "time_spent": context.time_spent(),
            }
            if self._buffer is not None:
                self._follow_buffer()
                state["replay"] = replay.copy_rest(self._buffer)
                state["replay_layout"] = self._layout
                self._copy_new_rows()
                state["replay_rows"] = self._copied_rows
                if trainer.has_user_code:
                    state["replay_checksum"] = replay.checksum(self._buffer)
            states = copy_algorithm_state(trainer.model), trainer.env_state()
            self._snapshot = _Snapshot(trainer.steps, weights, state, trainer.log_sizes(), *states)
            trainer.has_learnt |= trainer.model._n_updates > 0
            seconds = time.monotonic() - start
            self._is_slow = seconds > _SLOW_SNAPSHOT_SECONDS
            gap = min(seconds / _SNAPSHOT_TIME_FRACTION, _LONGEST_SNAPSHOT_GAP)
            gap = max(gap, seconds / _SLOW_SNAPSHOT_FRACTION)
            self._next_snapshot = time.monotonic() + gap
            unwritten = (rows for piece in self._unwritten_rows for rows in piece.arrays.values())
            if sum(rows.nbytes for rows in unwritten) > _SEGMENT_BYTES:
                self._write_rows()
                self._prune()

    def save(self) -> None:
        """Make a checkpoint of the snapshot just taken. All ranks call this together."""
        with self._context.stop.uninterrupted():
            with self._context.stopwatch.timing("saving"):
                self._write_part()
            self._strategy.barrier()
            if self._strategy.rank == 0:
                with self._context.stopwatch.timing("saving"):
                    checkpoints.commit_staged(self._context.run)
                    self._prune()

    def save_last_snapshot(self) -> None:
        """Leave this rank's part of a checkpoint, for the run's leader to commit. The last act."""
        if self._snapshot is not None and self._snapshot.step != self._saved_step:
            self._trainer.load_state_dict(self._snapshot.state["trainee"])
            self._write_part()

    def _write_part(self) -> None:
        snapshot, run, rank = self._snapshot, self._context.run, self._strategy.rank
        assert snapshot is not None
        if snapshot.step == self._saved_step:
            return
        staging = checkpoints.staged(run, snapshot.step)
        staging.path.mkdir(parents=True, exist_ok=True)
        self._write_rows()
        state = io.BytesIO()
        torch.save(snapshot.state, state)
        staging.state(rank).write_bytes(state.getbuffer())
        files = [staging.state(rank)]
        if rank == 0:
            states = snapshot.algorithm_state, snapshot.env_state
            save_policy(self._trainer.model, staging, snapshot.weights, *states)
            files += staging.policy_files()
        for path in snapshot.log_sizes:
            sync(path)
        logs = {log_name(run, path): size for path, size in snapshot.log_sizes.items()}
        checkpoints.finish_part(
            staging,
            rank,
            files,
            ranks=self._strategy.size,
            elapsed=snapshot.state["elapsed"],
            logs=self._earlier_logs | logs,
            replay=self._segments,
            evaluations=[vars(e) for e in self._trainer.evaluations if e.step <= snapshot.step],
            finish_reason=self._trainer.finish_reason,
        )
        self._saved_step, self._saved_at = snapshot.step, self._context.elapsed

    def _follow_buffer(self) -> None:
        """Start the copy of the rows anew, if a callback has replaced or reshaped the buffer."""
        buffer = self._trainer.model.replay_buffer
        layout = replay.layout(buffer)
        if buffer is not self._buffer or layout != self._layout:
            self._buffer, self._layout = buffer, layout
            self._unwritten_rows, self._segments = [], {}
            self._copied_rows, self._copied_at = 0, self._trainer.steps

    def _copy_new_rows(self) -> None:
        assert self._buffer is not None
        steps = self._trainer.steps
        expected = self._copied_rows + (steps - self._copied_at) // self._context.config.n_envs
        rows, self._copied_at = replay.rows_added(self._buffer, self._copied_rows, expected), steps
        if rows > self._copied_rows:
            self._unwritten_rows.append(replay.copy_rows(self._buffer, self._copied_rows, rows))
            self._copied_rows = rows
        oldest = rows - replay.capacity(self._buffer)
        self._unwritten_rows = [piece for piece in self._unwritten_rows if piece.last > oldest]
        self._segments = {
            name: crc for name, crc in self._segments.items() if last_row_of(name) > oldest
        }

    def _write_rows(self) -> None:
        if self._unwritten_rows:
            pieces = [tuple(piece) for piece in self._unwritten_rows]
            self._segments |= write_segment(self._context.run, self._copied_rows, pieces)
            self._unwritten_rows = []

    def _prune(self) -> None:
        checkpoints.prune(self._context.run, self._context.config.checkpoint.keep, self._segments)
