"""One rank's environments and model."""

import contextlib
import logging
import math
import time
from pathlib import Path
from typing import Any

from rlx.agents import state as agent_state
from rlx.agents.arguments import stock_class
from rlx.agents.build import build_model
from rlx.agents.device import choose_device, describe_device
from rlx.agents.fast import is_accelerated
from rlx.agents.generators import generator_states, restore_generators, seed_generators
from rlx.agents.iteration import Iterations, unsound_loss
from rlx.agents.threads import best_threads, use_threads
from rlx.distributed import statistics
from rlx.distributed.synchronous import update_together
from rlx.distributed.team import Team
from rlx.envs.backend_choice import choose_backend
from rlx.envs.games import Episode, Games
from rlx.envs.vec_env import GamesVecEnv
from rlx.errors import DivergedError
from rlx.runs.board import Board
from rlx.runs.recent import Recent, pooled
from rlx.runs.record import note_incident, read_record
from rlx.system.clock import AwakeClock, Unchanged
from rlx.system.cores import available_cores
from rlx.training.charts import Charts, rollout_scalars
from rlx.training.episode_log import EpisodeLog
from rlx.training.seat import Seat

# Short iterations follow one another for this long before anything else gets a turn.
_STRETCH_SECONDS = 0.05

log = logging.getLogger(__name__)


class Learner:
    def __init__(self, seat: Seat, team: Team, closing: contextlib.ExitStack) -> None:
        config, run = seat.config, seat.run
        self._seat, self._team = seat, team
        self._steps_offset = 0
        self.charts: Charts | None = None
        self.has_fresh_episodes = False
        self._stride = config.n_envs * team.size
        cores = available_cores()
        self._backend = choose_backend(config.env, config.n_envs, config.hardware, cores)
        self._games = Games(
            config.env,
            config.n_envs,
            self._backend,
            seed=config.seed,
            rank=seat.rank,
            ranks=config.hardware.world_size,
            on_replacement=lambda message: note_incident(run, "worker", self.steps, message),
        )
        self._env = GamesVecEnv(self._games, self._log_episodes)
        closing.callback(self._env.close)
        self.log = EpisodeLog(run, config, seat.rank, read_record(run).started)
        closing.callback(self.log.close)

        local_rank = seat.rank % config.hardware.ranks
        device = choose_device(config, self._env.observation_space, local_rank)
        self.model = build_model(config, self._env, device)
        threads = config.hardware.threads
        self.threads = best_threads(self.model, cores) if threads == "auto" else threads
        self._iterations = Iterations(self.model, config.total_timesteps)
        self._shared = statistics.moments(self.model.get_vec_normalize_env())
        self._in_step = Unchanged(AwakeClock())
        seat.vitals.heartbeat.device = describe_device(device)
        seat.vitals.each_tick(self._fill_heartbeat)

    @property
    def steps(self) -> int:
        """Those of the whole run."""
        return self._steps_offset + self._games.steps * self._stride

    @steps.setter
    def steps(self, steps: int) -> None:
        self._steps_offset = steps - self._games.steps * self._stride

    @property
    def scalars(self) -> dict[str, float]:
        return dict(self.model.logger.name_to_value)

    @property
    def setup(self) -> dict[str, Any]:
        """What has to stay the same for a resume to be exact."""
        return {
            "device": self.model.device.type,
            "threads": self.threads,
            "ranks": self._team.size,
            "the use of the fast paths": is_accelerated(self.model),
        }

    def start_episodes(self) -> None:
        """Begin afresh at the current step, with seeds that no earlier episode has had."""
        self._games.journal.skip_seeds(self.steps)
        if self._seat.rank or self.steps:
            seed_generators(self.model, self._seat.config.seed, self._seat.rank, self.steps)
        self._shared = statistics.moments(self.model.get_vec_normalize_env())
        self._iterations.start_episodes()
        self.has_fresh_episodes = True

    def replay_episodes(self, state: dict[str, Any]) -> bool:
        """Bring the environments back to where they were, and say whether that worked."""
        replayed = self._games.load_state_dict(state["games"])
        # Environments that draw from the global generators have just moved them.
        restore_generators(self.model, state["generators"])
        return replayed

    def get_ready(self, earlier: Recent) -> None:
        use_threads(self.threads)
        config = self._seat.config
        board = Board(self._seat.run, self._seat.rank if config.hardware.world_size > 1 else None)

        def scalars() -> dict[str, float]:
            recent = pooled([earlier, self.log.recent()])
            return rollout_scalars(recent) | self.log.take_scalars() | self.scalars

        self.charts = Charts(board, lambda: self.steps, scalars, config.total_timesteps)
        self._seat.vitals.each_tick(self.charts.write_if_due)
        log.info(
            "Hardware: %s, %s thread%s; %s environment%s, %s.",
            describe_device(self.model.device),
            *(self.threads, "s" * (self.threads > 1)),
            *(config.n_envs, "s" * (config.n_envs > 1)),
            self._backend,
        )

    def advance(self, next_due: int) -> None:
        if self._team.size == 1:
            self._advance_alone(next_due)
            return
        self.collect()
        start, waited = time.perf_counter(), self._seat.waits.seconds
        update_together(self.model, stock_class(self._seat.config.algo).train, self._team)
        self.share_statistics()
        self.after_update(time.perf_counter() - start - (self._seat.waits.seconds - waited))

    def collect(self) -> None:
        """One rollout among those of several ranks."""
        start = time.perf_counter()
        self._iterations.collect()
        self._iterations.set_steps(self.steps)
        self._after_collecting(time.perf_counter() - start)

    def after_update(self, seconds: float) -> None:
        self._seat.stopwatch.seconds["learning"] += seconds
        self._require_sound_losses()
        assert self.charts is not None
        self.charts.write_if_due()

    def share_statistics(self) -> None:
        normalizer = self.model.get_vec_normalize_env()
        if normalizer is not None and self._team.size > 1:
            seen = statistics.seen_since(self._shared, statistics.moments(normalizer))
            self._shared = statistics.merged(self._shared, self._shared, self._team.total(seen))
            statistics.set_moments(normalizer, self._shared)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "setup": self.setup,
            "progress": agent_state.copy_progress(self.model),
            "episodes": agent_state.copy_episodes(self.model),
            "generators": generator_states(self.model),
            "games": self._games.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the model's side; `replay_episodes` restores the environments'."""
        self.steps = state["steps"]
        agent_state.restore_attributes(self.model, state["progress"])
        self._shared = statistics.moments(self.model.get_vec_normalize_env())
        if "episodes" in state:
            agent_state.restore_attributes(self.model, state["episodes"])

    def log_sizes(self) -> dict[Path, int]:
        assert self.charts is not None
        return self.log.sizes() | {self.charts.board.path: self.charts.board.size}

    def flush_charts(self) -> None:
        assert self.charts is not None
        self.charts.write()

    def _advance_alone(self, next_due: int) -> None:
        """An iteration can be over in a millisecond, so next to nothing is done between two."""
        iterations, stop, now = self._iterations, self._seat.stop, time.perf_counter
        model, figures = self.model, self.model.logger.name_to_value.values()
        start = updated = now()
        deadline, learning = start + _STRETCH_SECONDS, 0.0
        while True:
            iterations.collect()
            collected = now()
            iterations.update()
            updated = now()
            learning += updated - collected
            if not math.isfinite(sum(figures)):
                self._require_sound_losses()
            if model.num_timesteps >= next_due or updated > deadline or stop.signal:
                break
        self._after_collecting(updated - start - learning)
        self.after_update(learning)

    def _after_collecting(self, seconds: float) -> None:
        stepping, self._env.seconds_stepping = self._env.seconds_stepping, 0.0
        self._seat.stopwatch.seconds["environments"] += stepping
        self._seat.stopwatch.seconds["acting"] += seconds - stepping

    def _require_sound_losses(self) -> None:
        if loss := unsound_loss(self.model):
            raise DivergedError(loss)

    def _log_episodes(self, episodes: list[Episode]) -> None:
        is_first = not self.log.count
        self.log.add(episodes, self.steps, self._seat.vitals.clock.now())
        if is_first and self.charts is not None:
            self.charts.write()

    def _fill_heartbeat(self) -> None:
        heartbeat, timeout = self._seat.vitals.heartbeat, self._backend.timeout
        heartbeat.steps, heartbeat.own_steps = self.steps, self._games.steps * self._env.num_envs
        heartbeat.episodes, heartbeat.recent = self.log.recent()
        # Workers have a time limit of their own.
        if self._backend.kind != "process":
            before, heartbeat.stuck = (
                heartbeat.stuck,
                self._in_step.seconds(self._env.stepping_since),
            )
            if before <= timeout < heartbeat.stuck:
                log.warning(
                    "One step of the environments has taken over %g s (hardware.timeout). "
                    "With hardware.vec=process, rlx replaces an environment that hangs.",
                    timeout,
                )
