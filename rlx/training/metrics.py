"""A rank's TensorBoard curves: the means of its episodes, and what its updates record."""

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common import logger as sb3
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from rlx.errors import DivergedError
from rlx.runs.folder import RunFolder
from rlx.runs.logs import Recent, pooled, read_recent
from rlx.runs.ranks import read_heartbeats
from rlx.system.files import AppendOnlyFile
from rlx.training.context import RankContext
from rlx.training.envs import Envs, LocalEnvs

_LOSS_KEYS = (
    "train/loss",
    "train/policy_loss",
    "train/policy_gradient_loss",
    "train/value_loss",
    "train/entropy_loss",
    "train/actor_loss",
    "train/critic_loss",
    "train/ent_coef_loss",
)


class TensorBoardLogger:
    """A TensorBoard event file: of the whole run, or with `rank` of that rank alone.

    TensorBoard's own writer works from a queue, so it cannot say how long its file is at a
    checkpoint. This one appends each record at once. Any thread may call it.
    """

    def __init__(self, run: RunFolder, step: int, rank: int | None = None) -> None:
        """`step` is the step to which the run has been rewound."""
        self.folder = run.tensorboard if rank is None else run.tensorboard / f"rank{rank}"
        self.folder.mkdir(parents=True, exist_ok=True)
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self.file = AppendOnlyFile(self.folder / name)
        self._records = RecordWriter(self.file)
        self._lock = threading.Lock()
        self.add_event(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # This mark makes a running TensorBoard drop its later points. It ignores the first mark
        # that it reads, and the earlier files may have none, so there are two.
        start = SessionLog(status=SessionLog.START)
        for _ in range(2):
            self.add_event(Event(wall_time=time.time(), step=step and step + 1, session_log=start))

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        """Record the values at one step."""
        if scalars:
            values = [Summary.Value(tag=tag, simple_value=float(x)) for tag, x in scalars.items()]
            self.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def add_event(self, event: Event) -> None:
        """Append one event of any kind."""
        with self._lock:
            self._records.write(event.SerializeToString())

    def close(self) -> None:
        """Close the file."""
        self.file.close()


class UpdateLogger(sb3.Logger):
    """The logger of a model. It sends each value once, at the step at which it was recorded.

    A value that is recorded again before `send` replaces the earlier one. Only the thread that
    trains may use it.
    """

    points_per_run = 100
    max_gap_seconds = 1.0

    def __init__(
        self, files: Sequence[TensorBoardLogger], step: Callable[[], int], total_timesteps: int
    ) -> None:
        super().__init__(folder=None, output_formats=[])
        self._files, self._step = files, step
        self._interval = total_timesteps // self.points_per_run
        self._unsent: dict[str, int] = {}  # the step at which each key was recorded
        self.next_step, self._next_time = 0, 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        """Give a copy of the model, or a pickle of it, a logger that writes nothing."""
        return sb3.Logger, (None, [])

    def record(self, key: str, value: Any, exclude: Any = None) -> None:
        self.name_to_value[key] = value
        self._unsent[key] = self._step()

    def dump(self, step: int = 0) -> None:
        """Do nothing: the trainer calls `send_if_due` after each update."""

    def send_if_due(self) -> None:
        """Send the new values if enough steps or time have passed."""
        if self._step() >= self.next_step or time.monotonic() > self._next_time:
            self.send()

    def send(self) -> None:
        """Send the values that have been recorded since the last call."""
        unsent, self._unsent = self._unsent, {}
        self.next_step = self._step() + self._interval
        self._next_time = time.monotonic() + self.max_gap_seconds
        for step in sorted(set(unsent.values())):
            scalars = self._scalars([key for key, at in unsent.items() if at == step], step)
            for file in self._files:
                file.log(step, scalars)

    def _scalars(self, keys: list[str], step: int) -> dict[str, float]:
        """Return the values to send, for the keys that were recorded at one step."""
        return {key: self.name_to_value[key] for key in keys}


def check_losses(logger: sb3.Logger) -> None:
    """Raise DivergedError if a loss of the last update was NaN or infinite."""
    values = logger.name_to_value
    # One sum is quicker than a look at each loss. But user code may record values that are text.
    if type(logger) is UpdateLogger and math.isfinite(sum(values.values())):
        return
    for key in filter(values.__contains__, _LOSS_KEYS):
        if isinstance(values[key], float | np.floating) and not math.isfinite(values[key]):
            raise DivergedError(f"{key} is {values[key]}")


class Metrics:
    """All the curves of one rank. The main rank also has those of the whole run."""

    update_logger: UpdateLogger  # set once the model is built

    def __init__(
        self, context: RankContext, envs: Envs, start_step: int, resources: contextlib.ExitStack
    ) -> None:
        run = context.run
        self._context, self._envs = context, envs
        self._is_alone = context.config.hardware.world_size == 1
        self.files: list[TensorBoardLogger] = []
        self._samplers: list[_Sampler] = []
        self._previous_episodes = Recent(0, [])  # from before this process started
        if context.is_main_rank:
            self._previous_episodes = read_recent(run, run.record.scored_after)
            self.run_file = self._open(TensorBoardLogger(run, start_step), resources)
        if self._is_alone:
            self._rank_file = self.run_file
        elif not context.is_server:
            rank_file = TensorBoardLogger(run, start_step, context.rank)
            self._rank_file = self._open(rank_file, resources)

    def start(self) -> None:
        """Start to sample the episodes' means. Call this once the step count is restored."""
        envs, heartbeat = self._envs, self._context.heartbeat
        if isinstance(envs, LocalEnvs):
            previous = self._previous_episodes if self._is_alone else Recent(0, [])

            def rank_scalars() -> dict[str, float]:
                recent = pooled([previous, envs.episodes.recent()])
                return _rollout_scalars(recent) | envs.episodes.take_scalars()

            self._rank_sampler = self._add_sampler(self._rank_file, rank_scalars)
            envs.on_first_episode = self._rank_sampler.write
        if self._context.is_main_rank and not self._is_alone:
            self._add_sampler(self.run_file, lambda: _rollout_scalars(self.recent_episodes()))
        for sampler in self._samplers:
            heartbeat.each_tick(sampler.write_if_due)

    def recent_episodes(self) -> Recent:
        """Return the latest episodes of all ranks. The other ranks' come from their heartbeats."""
        own = self._context.heartbeat.message
        self._envs.fill_heartbeat(own)
        others = {} if self._is_alone else read_heartbeats(self._context.run)
        ranks = [Recent(beat.episodes, beat.recent) for beat in (others | {own.rank: own}).values()]
        return pooled([self._previous_episodes, *ranks])

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        """Add values to the curves of the whole run."""
        self.run_file.log(step, scalars)

    def write_if_due(self) -> None:
        """Write a point of this rank's own curves, if enough steps or time have passed."""
        self.update_logger.send_if_due()
        if not self._context.is_server:
            self._rank_sampler.write_if_due()

    def flush(self) -> None:
        """Write the points of the current step that are not written yet."""
        self.update_logger.send()
        for sampler in self._samplers:
            sampler.write()

    def log_sizes(self) -> dict[Path, int]:
        """Return the size of each file, to which a resume rewinds it."""
        return {logger.file.path: logger.file.size for logger in self.files}

    def _open(self, file: TensorBoardLogger, resources: contextlib.ExitStack) -> TensorBoardLogger:
        resources.callback(file.close)
        self.files.append(file)
        return file

    def _add_sampler(
        self, file: TensorBoardLogger, scalars: Callable[[], dict[str, float]]
    ) -> "_Sampler":
        sampler = _Sampler(file, scalars, self._envs, self._context.config.total_timesteps)
        self._samplers.append(sampler)
        return sampler


class _Sampler:
    """Writes the current `scalars` every so many steps, and at least every two seconds."""

    _POINTS_PER_RUN = 500
    _MAX_GAP_SECONDS = 2.0

    def __init__(
        self,
        file: TensorBoardLogger,
        scalars: Callable[[], dict[str, float]],
        envs: Envs,
        total_timesteps: int,
    ) -> None:
        self._file, self._scalars, self._envs = file, scalars, envs
        self._interval = total_timesteps // self._POINTS_PER_RUN
        self._last_step = envs.global_step
        self._start_time = self._last_time = time.monotonic()
        self._lock = threading.Lock()

    def write_if_due(self) -> None:
        waited = time.monotonic() - self._last_time
        # A point costs half a millisecond, so the shortest gap grows with the age of the run.
        min_gap = min(max(0.1 * (self._last_time - self._start_time), 0.05), 0.5)
        has_steps = self._envs.global_step - self._last_step >= self._interval
        if waited > min_gap and (has_steps or waited > self._MAX_GAP_SECONDS):
            self.write()

    def write(self) -> None:
        with self._lock:
            step = self._envs.global_step
            if step > self._last_step:
                self._last_step, self._last_time = step, time.monotonic()
                self._file.log(step, self._scalars())


def _rollout_scalars(recent: Recent) -> dict[str, float]:
    """Return the mean return, length and success of the latest episodes, under SB3's names."""
    means = {
        "rollout/ep_rew_mean": recent.score,
        "rollout/ep_len_mean": recent.length,
        "rollout/success_rate": recent.success_rate,
    }
    return {name: mean for name, mean in means.items() if mean is not None}
