"""The environments that a trainer learns from, and the log of their episodes."""

import contextlib
import logging
import resource
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import numpy as np

from rlx.config.algorithms import algorithm_of, has_own_buffer, uses_her
from rlx.config.environments import SUCCESS_KEY
from rlx.config.schema import TrainConfig
from rlx.distributed.group import ProcessGroup
from rlx.envs.batched.tracker import make_tracker
from rlx.envs.quick_check import choose_backend
from rlx.envs.tracker import Episode, EpisodeTracker
from rlx.envs.vec_env import TrainingVecEnv, UserCodeVecEnv
from rlx.monitor.writer import MonitorWriter
from rlx.runs.logs import WINDOW, Recent, Result, monitor_layout, succeeded
from rlx.runs.ranks import Heartbeat
from rlx.runs.record import IncidentKind
from rlx.system.resources import available_cores
from rlx.training.context import RankContext, Stopwatch

_GOLDEN_RATIO = (1 + 5**0.5) / 2

log = logging.getLogger(__name__)


class Envs(Protocol):
    """A trainer's view of the environments: its own, or those of a parameter server's workers."""

    @property
    def global_step(self) -> int:
        """The steps of the whole run."""

    def env_state(self) -> bytes | None:
        """Return the state of an environment and its wrappers, which the policy may depend on."""

    def log_sizes(self) -> dict[Path, int]:
        """Return the size of each file of episodes."""

    def fill_heartbeat(self, heartbeat: Heartbeat) -> None:
        """Put the step count and the latest episodes into a heartbeat."""

    def record_time(self, stopwatch: Stopwatch, seconds_collecting: float | None) -> None:
        """Account for the time of the latest rollouts, which is None if nobody has measured it."""

    def close_early(self) -> bool:
        """Close the environments of a run that has ended. Return whether there were any."""


class LocalEnvs:
    """One rank's own environments."""

    def __init__(self, context: RankContext, resources: contextlib.ExitStack) -> None:
        config = context.config
        self._context = context
        self._step_offset = 0
        self._ranks_in_step = 1 if context.is_worker else config.hardware.world_size
        self._shared_reset_steps = 0
        self.on_first_episode: Callable[[], None] = lambda: None
        self.tracker = self._make_tracker()
        # SB3's view of the environments, on which the model is built.
        self.vec_env = (
            UserCodeVecEnv(self.tracker, self._log_episodes, lambda: context.elapsed)
            if context.has_user_code
            else TrainingVecEnv(self.tracker, self._log_episodes)
        )
        resources.callback(self.vec_env.close)
        self.tracker.with_infos = context.has_user_code or _buffer_reads_infos(config)
        resources.enter_context(_raised_open_file_limit())
        self.episodes = EpisodeLog(context)
        resources.callback(self.episodes.close)

    @property
    def global_step(self) -> int:
        return self._step_offset + self.tracker.agent_steps * self._ranks_in_step

    @global_step.setter
    def global_step(self, step: int) -> None:
        self._step_offset = step - self.tracker.agent_steps * self._ranks_in_step

    def share_reset_steps(self, group: ProcessGroup) -> None:
        """Correct `global_step`, which has assumed that each rank had as many reset steps."""
        if self.tracker.config.is_batched:
            own = self.tracker.reset_steps - self._shared_reset_steps
            self._shared_reset_steps += own
            self._step_offset += own * group.size - int(group.all_reduce(np.array([own], float))[0])

    def env_state(self) -> bytes | None:
        return self.tracker.env_state()

    def log_sizes(self) -> dict[Path, int]:
        return self.episodes.sizes()

    def fill_heartbeat(self, heartbeat: Heartbeat) -> None:
        heartbeat.steps = self.global_step
        heartbeat.own_steps = self.tracker.agent_steps
        heartbeat.episodes, heartbeat.recent = self.episodes.recent()

    def record_time(self, stopwatch: Stopwatch, seconds_collecting: float | None) -> None:
        seconds_stepping, self.vec_env.seconds_stepping = self.vec_env.seconds_stepping, 0.0
        stopwatch.seconds["environments"] += seconds_stepping
        if seconds_collecting is not None:
            stopwatch.seconds["acting"] += seconds_collecting - seconds_stepping

    def close_early(self) -> bool:
        self.tracker.close_early()
        return True

    def _make_tracker(self) -> EpisodeTracker:
        context, config = self._context, self._context.config
        # A timing may move the environments into worker processes. But user code may expect them
        # in this process, as in SB3, and action masks would cost a second exchange at each step.
        prefers_inline = context.has_user_code or algorithm_of(config.algo).masked
        may_time = config.env.replay and not prefers_inline
        backend = choose_backend(
            config.env,
            config.n_envs,
            config.hardware,
            available_cores(),
            may_time=may_time,
            has_user_code=context.has_user_code,
        )

        def note_replacement(message: str) -> None:
            context.run.note(IncidentKind.WORKER_REPLACED, self.global_step, message)

        tracker = make_tracker(
            config,
            backend,
            rank=context.rank,
            ranks=config.hardware.world_size,
            on_replacement=note_replacement,
        )
        if tracker.backend != backend:
            log.info(
                "The environment cannot be built twice in one process, so each copy has its own."
            )
        return tracker

    def _log_episodes(self, episodes: list[Episode]) -> None:
        is_first = self.episodes.count == 0
        self.episodes.add(episodes, self.global_step, self._context.elapsed)
        if is_first:
            self.on_first_episode()


class EpisodeLog:
    """One rank's Monitor files, one for each environment object, and its latest episodes."""

    def __init__(self, context: RankContext) -> None:
        run, config = context.run, context.config
        run.monitors.mkdir(exist_ok=True)
        header, columns = monitor_layout(config, run.record.started)
        self._is_batched = config.env.is_batched
        self._writers = [
            MonitorWriter(run.monitor(context.rank, env), header, columns)
            for env in range(1 if self._is_batched else config.n_envs)
        ]
        self._rank = context.rank
        self._info_columns, self._info_sums = config.env.info_columns, config.env.info_sums
        self.count = 0  # of the episodes since this process started
        self._latest: deque[Result] = deque(maxlen=WINDOW)
        self._not_in_metrics: deque[Episode] = deque()

    def add(self, episodes: list[Episode], global_step: int, elapsed: float) -> None:
        """Write the episodes that ended at one step."""
        if self._is_batched:
            if len(episodes) > WINDOW:
                # A score is that of the last rows, which must not all be of one end of the batch.
                spread = np.argsort(np.arange(len(episodes)) * _GOLDEN_RATIO % 1)
                episodes = [episodes[position] for position in spread.tolist()]
            rows = [
                (score, length, global_step, env, *rest) for env, score, length, rest in episodes
            ]
            self._writers[0].write_all(elapsed, rows)
        else:
            for env, score, length, extras in episodes:
                self._writers[env].write_all(elapsed, [(score, length, global_step, *extras)])
        self.count += len(episodes)
        for _, score, length, extras in episodes[-WINDOW:]:
            success = None
            if SUCCESS_KEY in self._info_columns:
                success = succeeded(extras[self._info_columns.index(SUCCESS_KEY)])
            self._latest.append((global_step, score, length, success))
        if self._info_sums or not self._is_batched:
            self._not_in_metrics += episodes

    def recent(self) -> Recent:
        """Return the number of episodes since this process started, and the latest of them."""
        return Recent(self.count, list(self._latest))

    def take_scalars(self) -> dict[str, float]:
        """Return the means since the last call: each environment's return, and `env.info_sums`."""
        values: dict[str, list[float]] = {}
        while self._not_in_metrics:
            env, score, _, extras = self._not_in_metrics.popleft()
            if not self._is_batched:
                values.setdefault(f"env/{self._rank}.{env}", []).append(score)
            for key in self._info_sums:
                total = extras[self._info_columns.index(key)]
                values.setdefault(f"info_sums/{key}", []).append(total)
        return {name: statistics.fmean(samples) for name, samples in values.items()}

    def sizes(self) -> dict[Path, int]:
        """Return the size of each file."""
        return {writer.path: writer.size for writer in self._writers}

    def close(self) -> None:
        """Close the files."""
        for writer in self._writers:
            writer.close()


def _buffer_reads_infos(config: TrainConfig) -> bool:
    """Return whether the replay buffer may read more from `infos` than why an episode ended."""
    if uses_her(config.algo):
        return bool(getattr(config.algo, "replay_buffer_kwargs", {}).get("copy_info_dict"))
    return has_own_buffer(config.algo)


@contextlib.contextmanager
def _raised_open_file_limit() -> Iterator[None]:
    # Each environment holds a file and its lock open.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
