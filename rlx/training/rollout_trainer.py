"""A trainer that learns from environments of its own."""

import functools
import inspect
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from rlx.algorithms import state as agent_state
from rlx.algorithms.acceleration import is_accelerated
from rlx.algorithms.building import build_model
from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.device import choose_device, describe_device
from rlx.algorithms.iteration import Iterations, non_finite_loss
from rlx.algorithms.rng import rng_state, seed_rng
from rlx.algorithms.saved_model import SavedModel
from rlx.algorithms.threads import best_threads, use_threads
from rlx.config.algorithms import algorithm_of
from rlx.config.hyperparameters import SCHEDULE_KEYS, split_schedule, uses_her
from rlx.config.schema import TrainConfig
from rlx.config.validation import flatten
from rlx.distributed import gradients, statistics
from rlx.envs.tracker import Episode, EpisodeTracker
from rlx.envs.vec_env import TrainingVecEnv
from rlx.envs.vector.backend_choice import choose_backend
from rlx.envs.vector.base import Call
from rlx.errors import DivergedError
from rlx.runs.creation import library_versions
from rlx.runs.policy_files import PolicyFiles
from rlx.runs.recent import Recent, pooled
from rlx.runs.record import note_incident, read_record
from rlx.system.cores import available_cores
from rlx.system.imports import import_object
from rlx.system.sources import source_checksums, users_classes
from rlx.training.episode_log import EpisodeLog
from rlx.training.loggers.base import Logger
from rlx.training.loggers.metrics import MetricsLogger, open_loggers, rollout_scalars
from rlx.training.loggers.tensorboard import TensorBoardLogger
from rlx.training.loggers.updates import UpdateLogger
from rlx.training.restoring import ROUNDING_VERSION, USES_FAST_PATHS, resume_rollouts
from rlx.training.trainer import Trainer

# Short iterations follow one another for this long before anything else gets a turn.
_STRETCH_SECONDS = 0.05

log = logging.getLogger(__name__)


class RolloutTrainer(Trainer):
    """One rank's environments and model: it collects a rollout, then updates by its strategy."""

    def set_up(self) -> None:
        context, strategy = self.context, self.strategy
        self.build()
        context.heartbeat.set_stage("connected")
        elapsed = 0.0
        if self.resumed:
            elapsed = resume_rollouts(self, self.resumed)
            if "algo.ent_coef" in self.forked_values():
                agent_state.restart_entropy_tuning(self.model)
        else:
            self.start_episodes()
            self.start_user_code()
        strategy.broadcast_parameters(self.model.policy)
        if strategy.any(self._has_fresh_episodes)[0]:
            self._pool_statistics()
        self.start_logging()
        context.set_elapsed(elapsed)
        context.waits.seconds = context.stopwatch.seconds.pop("communication", 0.0)
        if self.leads:
            self.start_reporting(self.own_metrics if strategy.size == 1 else None)
            if strategy.size > 1:
                self.update_log.loggers.append(self.metrics)

    def build(self) -> None:
        """Make the environments, their logs and the model, and join the other ranks."""
        context, config, run = self.context, self.context.config, self.context.run
        self._steps_offset = 0
        self.own_metrics: MetricsLogger | None = None
        self._has_fresh_episodes = False
        self._stride = config.n_envs * self.strategy.size
        cores = available_cores()
        # Users' code may expect to find its environments in this process, as it does in SB3, and
        # masks would cost a second exchange with the workers at each step.
        may_time = not (self.has_user_code or algorithm_of(config.algo).masked)
        may_time &= config.env.replay
        backend = choose_backend(
            config.env, config.n_envs, config.hardware, cores, may_time=may_time
        )
        self.tracker = EpisodeTracker(
            config.env,
            config.n_envs,
            backend,
            seed=config.seed,
            rank=context.rank,
            ranks=config.hardware.world_size,
            on_replacement=lambda message: note_incident(run, "worker", self.steps, message),
        )
        if self.tracker.pool.backend != backend:
            log.info(
                "The environment cannot be built twice in one process, so each copy has its own."
            )
        self._env = self.make_env(self._log_episodes)
        self.tracker.with_infos = self.has_user_code or _stores_infos(config)
        self.resources.callback(self._env.close)
        self._loggers = self._open_loggers()
        self.episodes = EpisodeLog(run, config, context.rank, read_record(run).started)
        self.resources.callback(self.episodes.close)

        context.heartbeat.set_stage("joining")
        self.strategy.connect()
        local_rank = context.rank % config.hardware.ranks
        device = choose_device(config, self._env.observation_space, local_rank, self.strategy)
        self.strategy.use_device(device)
        self.model = build_model(config, self._env, device)
        threads = config.hardware.threads
        self.threads = best_threads(self.model, cores) if threads == "auto" else threads
        if config.init and not self.resumed:
            files = PolicyFiles.in_folder(run.init)
            SavedModel.read(files).initialize(self.model)
            self.tracker.load_env_state(files.read_env_state(), only_wrappers=True)
        self.update_log = self.make_logger()
        self.model.set_logger(self.update_log)
        self._iterations = self.make_iterations()
        own = self.users_definitions()
        self.sources = source_checksums(own)
        if not (own or self.has_user_code or getattr(self.model, "action_noise", None)):
            self.tracker.pool.call([0], Call("light_rng"))
        self._pooled = statistics.moments(self.model.get_vec_normalize_env())
        context.heartbeat.message.device = describe_device(device)
        context.heartbeat.each_tick(self._fill_heartbeat)

    def make_env(self, on_episodes: Callable[[list[Episode]], None]) -> TrainingVecEnv:
        """The tracker's environments, as the model is to see them."""
        return TrainingVecEnv(self.tracker, on_episodes)

    def make_logger(self) -> UpdateLogger:
        """The logger of the model that has just been built."""
        steps = functools.partial(getattr, self.model, "num_timesteps")
        return UpdateLogger(list(self._loggers), steps, self.context.config.total_timesteps)

    @property
    def uses_fast_paths(self) -> bool:
        """Whether the next update takes the fast paths."""
        return is_accelerated(self.model)

    def make_iterations(self) -> Iterations:
        """What steps the model that has just been built."""
        return Iterations(self.model, self.context.config.total_timesteps)

    def forked_values(self) -> dict[str, Any]:
        """The keys that a fork has changed since the checkpoint, with their new values."""
        parent = read_record(self.context.run).parent
        if not (parent and self.resumed and parent.step == self.resumed.step):
            return {}
        values = flatten(self.context.config.to_dict())
        return {key: values.get(key) for key in parent.changed}

    def users_definitions(self) -> list[Any]:
        """The user's own classes and functions that go into learning, but for the environment's."""
        model, algo = self.model, self.context.config.algo
        buffers = [getattr(model, name, None) for name in ("rollout_buffer", "replay_buffer")]
        schedules = [getattr(algo, key, None) for key in SCHEDULE_KEYS]
        paths = [each for each in schedules if each and not split_schedule(each)]
        functions = [import_object(path, "algo") for path in paths]
        classes = users_classes([model, *buffers, *model.policy.modules()])
        return classes + [each for each in functions if inspect.isfunction(each)]

    def start_user_code(self) -> None:
        """Called right after the environments' first reset, at a start and at a resume alike."""
        self.tracker.journal.calls.is_opening = False

    def restore_user_code(self, state: dict[str, Any]) -> list[str]:
        """Put back the state of users' code, and return each reason why that may not be all."""
        return [f"the checkpoint was made with {name}" for name in state.get("user", {})]

    @property
    def steps(self) -> int:
        """Those of the whole run."""
        return self._steps_offset + self.tracker.steps * self._stride

    @steps.setter
    def steps(self, steps: int) -> None:
        self._steps_offset = steps - self.tracker.steps * self._stride

    @property
    def setup(self) -> dict[str, Any]:
        """What has to stay the same for a resume to be exact."""
        return {
            "device": self.model.device.type,
            "threads": self.threads,
            "ranks": self.strategy.size,
            USES_FAST_PATHS: self.uses_fast_paths,
            ROUNDING_VERSION: kernels.ROUNDING,
            "the processor's instruction set": torch.backends.cpu.get_cpu_capability(),
            **{name: version for name, version in library_versions().items() if name != "rlx"},
        }

    def start_episodes(self) -> None:
        """Begin afresh at the current step, with seeds that no earlier episode has had."""
        self.tracker.journal.skip_seeds(self.steps)
        if self.context.rank or self.steps:
            seed_rng(self.model, self.context.config.seed, self.context.rank, self.steps)
        self._pooled = statistics.moments(self.model.get_vec_normalize_env())
        self._iterations.start_episodes()
        self._has_fresh_episodes = True

    def env_state(self) -> bytes | None:
        return self.tracker.env_state()

    def close_environments(self) -> bool:
        self.tracker.close_early()
        return True

    def pooled_recent(self) -> Recent:
        self._fill_heartbeat()  # a hook must not see episodes that are half a second old
        return super().pooled_recent()

    def start_logging(self) -> None:
        """Take up the chosen threads, and start this rank's own metrics."""
        context, config = self.context, self.context.config
        self.resources.enter_context(use_threads(self.threads))
        alone = config.hardware.world_size == 1
        earlier = self.earlier if alone else Recent(0, [])

        def scalars() -> dict[str, float]:
            recent = pooled([earlier, self.episodes.recent()])
            return rollout_scalars(recent) | self.episodes.take_scalars()

        self.own_metrics = MetricsLogger(
            self._loggers, lambda: self.steps, scalars, config.total_timesteps
        )
        context.heartbeat.each_tick(self.own_metrics.write_if_due)
        log.info(
            "Hardware: %s, %s thread%s; %s environment%s, %s.",
            describe_device(self.model.device),
            *(self.threads, "s" * (self.threads > 1)),
            *(config.n_envs, "s" * (config.n_envs > 1)),
            self.tracker.pool.backend,
        )

    def advance(self, next_due: int) -> None:
        if self.strategy.size == 1:
            self._advance_alone(next_due)
            return
        self.collect()
        start, waited = time.perf_counter(), self.context.waits.seconds
        if getattr(self.model, "takes_strategy", False):
            self.model.train(self.strategy)
        else:
            gradients.train_synchronously(self.model, self.strategy)
        self._pool_statistics()
        self.after_update(time.perf_counter() - start - (self.context.waits.seconds - waited))

    def collect(self) -> None:
        """One rollout among those of several ranks."""
        start = time.perf_counter()
        self._iterations.collect()
        self._iterations.set_steps(self.steps)
        self._after_collecting(time.perf_counter() - start)

    def after_update(self, seconds: float) -> None:
        """Account for an update that took `seconds`, check its losses and log them."""
        self.context.stopwatch.seconds["learning"] += seconds
        self._check_losses()
        assert self.own_metrics is not None
        self.update_log.send_if_due()
        self.own_metrics.write_if_due()

    def _pool_statistics(self) -> None:
        normalizer = self.model.get_vec_normalize_env()
        if normalizer is not None and self.strategy.size > 1:
            seen = statistics.seen_since(self._pooled, statistics.moments(normalizer))
            total = self.strategy.all_reduce(seen)
            self._pooled = statistics.merged(self._pooled, self._pooled, total)
            statistics.set_moments(normalizer, self._pooled)

    def state_dict(self) -> dict[str, Any]:
        # What was recorded before a checkpoint must be in the logs that it vouches for.
        self.update_log.send()
        return {
            "steps": self.steps,
            "setup": self.setup,
            "sources": self.sources,
            "progress": agent_state.copy_progress(self.model),
            "episodes": agent_state.copy_episodes(self.model),
            "generators": rng_state(self.model),
            "games": self.tracker.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the model's side; the tracker restores the environments'."""
        self.steps = state["steps"]
        agent_state.restore_attributes(self.model, state["progress"])
        self._pooled = statistics.moments(self.model.get_vec_normalize_env())
        if "episodes" in state:
            agent_state.restore_attributes(self.model, state["episodes"])

    def log_sizes(self) -> dict[Path, int]:
        assert self.own_metrics is not None
        return self.episodes.sizes() | self.own_metrics.log_sizes() | super().log_sizes()

    def flush_metrics(self) -> None:
        assert self.own_metrics is not None
        self.update_log.send()
        self.own_metrics.write()
        super().flush_metrics()

    def _open_loggers(self) -> list[Logger]:
        run, alone = self.context.run, self.context.config.hardware.world_size == 1
        step = self.resumed.step if self.resumed else 0
        loggers: list[Logger] = (
            open_loggers(run, step) if alone else [TensorBoardLogger(run, step, self.context.rank)]
        )
        for logger in loggers:
            self.resources.callback(logger.close)
        return loggers

    def _advance_alone(self, next_due: int) -> None:
        """An iteration can be over in a millisecond, so next to nothing is done between two."""
        iterations, stop, now = self._iterations, self.context.stop, time.perf_counter
        model, metrics = self.model, self.model.logger.name_to_value.values()
        start = updated = now()
        next_due = min(next_due, self.update_log.next_step)
        deadline, learning = start + _STRETCH_SECONDS, 0.0
        while True:
            iterations.collect()
            collected = now()
            iterations.update()
            updated = now()
            learning += updated - collected
            if not math.isfinite(sum(metrics)):
                self._check_losses()
            if model.num_timesteps >= next_due or updated > deadline or stop.signal:
                break
        self._after_collecting(updated - start - learning)
        self.after_update(learning)

    def _after_collecting(self, seconds: float) -> None:
        stepping, self._env.seconds_stepping = self._env.seconds_stepping, 0.0
        self.context.stopwatch.seconds["environments"] += stepping
        self.context.stopwatch.seconds["acting"] += seconds - stepping

    def _check_losses(self) -> None:
        if loss := non_finite_loss(self.model):
            raise DivergedError(loss)

    def _log_episodes(self, episodes: list[Episode]) -> None:
        is_first = not self.episodes.count
        self.episodes.add(episodes, self.steps, self.context.elapsed)
        if is_first and self.own_metrics is not None:
            self.own_metrics.write()

    def _fill_heartbeat(self) -> None:
        heartbeat = self.context.heartbeat.message
        heartbeat.steps, heartbeat.own_steps = self.steps, self.tracker.steps * self._env.num_envs
        heartbeat.episodes, heartbeat.recent = self.episodes.recent()


def _stores_infos(config: TrainConfig) -> bool:
    """Whether the replay buffer may read more from `infos` than why an episode ended."""
    if uses_her(config.algo):
        return bool(getattr(config.algo, "replay_buffer_kwargs", {}).get("copy_info_dict"))
    return bool(getattr(config.algo, "replay_buffer_class", None))
