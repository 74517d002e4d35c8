"""Training through a parameter server: the server's side and a worker's."""

import logging
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlx.algorithms.building import build_model
from rlx.algorithms.cpu.a2c import FastA2C
from rlx.algorithms.iteration import Iterations
from rlx.algorithms.saved_model import SavedModel
from rlx.algorithms.state import copy_progress, restore_attributes
from rlx.algorithms.threads import use_threads
from rlx.distributed import gradients, statistics
from rlx.distributed.links import Link, Pull, Push, ServerLinks
from rlx.runs.policy_files import PolicyFiles
from rlx.runs.rewind import log_name
from rlx.system.clock import AwakeClock, Unchanged
from rlx.training.loggers.updates import UpdateLogger
from rlx.training.preflight import spaces_only
from rlx.training.restoring import load_model, warn_inexact
from rlx.training.rollout_trainer import RolloutTrainer
from rlx.training.trainer import Trainer

log = logging.getLogger(__name__)


class ServerTrainer(Trainer):
    """A parameter server: it has no environments, and applies the gradients that workers push.

    A worker waits for the update that its gradient goes into, and so never races ahead.
    """

    def set_up(self) -> None:
        context, config = self.context, self.context.config
        assert config.gradients_per_update != "all"
        self._needed = config.gradients_per_update
        workers = config.hardware.world_size
        # Workers of equal speed are about workers / K updates behind.
        usual = 4 * math.ceil(workers / self._needed)
        self._max_staleness = usual if config.max_staleness == "auto" else config.max_staleness
        self.model = build_model(config, spaces_only(config), torch.device("cpu"))
        self.resources.enter_context(use_threads(1))
        if config.init and not self.resumed:
            SavedModel.read(PolicyFiles.in_folder(context.run.init)).initialize(self.model)
        self.steps = 0
        self._iterations = Iterations(self.model, config.total_timesteps)
        self._received = [0] * workers  # gradients from each
        self._dropped = self._total_staleness = 0
        self._log_sizes: dict[Path, int] = {}
        self._env_state: bytes | None = None
        self._links = ServerLinks(context.store, workers)
        self._unheard = [Unchanged(AwakeClock()) for _ in range(workers)]
        context.heartbeat.message.device = "cpu"
        context.heartbeat.each_tick(self._fill_heartbeat)
        self.resources.callback(self._log_summary)
        context.set_elapsed(0.0)
        if self.resumed:
            state = load_model(self, self.resumed, 0)
            self.load_state_dict(state)
            context.set_elapsed(state["elapsed"])
            self._env_state = PolicyFiles.in_folder(self.resumed).read_env_state()
            warn_inexact(context, self.resumed, "a parameter server's workers keep no fixed order")
        context.heartbeat.set_stage("serving")
        self.start_reporting()
        self._update_log = UpdateLogger([self.metrics], lambda: self.steps, config.total_timesteps)
        self.model.set_logger(self._update_log)

    def env_state(self) -> bytes | None:
        return self._env_state

    def advance(self, next_due: int) -> None:
        pushes: dict[int, Push] = {}
        while len(pushes) < self._needed:
            with (
                self.context.stopwatch.timing("waiting for gradients"),
                self.context.heartbeat.stalls.paused(),
            ):
                worker, push = self._links.inbox.get()
            if push is not None and self._accept(worker, push):
                pushes[worker] = push
            else:
                self._links.answer(worker, self._pull())
        with self.context.stopwatch.timing("learning"):
            staleness = [self.model._n_updates - push.version for push in pushes.values()]
            mean = torch.from_numpy(sum(push.gradient for push in pushes.values()) / len(pushes))
            self._iterations.set_steps(self.steps)
            self.model._update_learning_rate(self.model.policy.optimizer)
            gradients.apply_gradient(self.model, mean, self.model.max_grad_norm)
            buffers = np.mean([push.buffers for push in pushes.values()], axis=0)
            gradients.set_flat_buffers(self.model, buffers)
            self.model._n_updates += 1
            pull = None if self.is_ending else self._pull()
        for worker in pushes:
            self._links.answer(worker, pull)
        scalars = pushes[worker].losses | {
            "server/staleness": sum(staleness) / len(staleness),
            "server/dropped": self._dropped,
        }
        for name, value in scalars.items():
            self._update_log.record(name, value)
        self._update_log.send_if_due()

    def flush_metrics(self) -> None:
        self._update_log.send()
        super().flush_metrics()

    def end_training(self) -> None:
        absent = [str(worker) for worker, count in enumerate(self._received) if not count]
        if absent and any(self._received):
            log.warning(
                "Training ended before a gradient came from rank %s. "
                "gradients_per_update=%s waits for every rank.",
                " or ".join(absent),
                self.context.config.hardware.world_size,
            )

    def _log_summary(self) -> None:
        received = sum(self._received)
        log.info(
            "Server: %s gradients, mean staleness %.2f updates, %s dropped as staler than %s.",
            *(received, self._total_staleness / max(received, 1)),
            *(self._dropped, self._max_staleness),
        )

    def state_dict(self) -> dict[str, Any]:
        self._update_log.send()
        return {"steps": self.steps, "progress": copy_progress(self.model)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        restore_attributes(self.model, state["progress"])

    def log_sizes(self) -> dict[Path, int]:
        return self._log_sizes | super().log_sizes()

    def _accept(self, worker: int, push: Push) -> bool:
        # Its steps were taken and logged, whether or not its gradient is used.
        self.steps += push.steps
        self._env_state = push.env_state
        run, normalizer = self.context.run, self.model.get_vec_normalize_env()
        self._log_sizes |= {run.path / name: size for name, size in push.log_sizes.items()}
        merged = statistics.merged(statistics.moments(normalizer), push.base, push.seen)
        statistics.set_moments(normalizer, merged)
        staleness = self.model._n_updates - push.version
        self._received[worker] += 1
        self._total_staleness += staleness
        self._dropped += staleness > self._max_staleness
        return bool(staleness <= self._max_staleness)

    def _pull(self) -> Pull:
        return Pull(
            gradients.flat_weights(self.model).numpy(),
            self.model._n_updates,
            self.steps,
            self.context.elapsed,
            statistics.moments(self.model.get_vec_normalize_env()),
            gradients.flat_buffers(self.model),
        )

    def _fill_heartbeat(self) -> None:
        heartbeat = self.context.heartbeat.message
        heartbeat.steps = self.steps
        heartbeat.unheard = {
            str(worker): self._unheard[worker].seconds(turn)
            for worker, turn in enumerate(self._links.turns)
        }


class WorkerTrainer(RolloutTrainer):
    """A parameter server's worker. It saves nothing: the server holds all that there is to save."""

    def set_up(self) -> None:
        context, self.leads = self.context, False
        self.build()
        with context.waits.on_peers():
            self._link = Link(context.store, context.rank, is_server=False)
        self._pull = first = self._exchange(None)
        assert first is not None
        context.heartbeat.set_stage("connected")
        self.steps = first.steps
        context.set_elapsed(first.elapsed)
        if self.resumed:
            self.tracker.load_env_state(PolicyFiles.in_folder(self.resumed).read_env_state())
        self.start_episodes()
        self.start_logging()

    def run_loop(self) -> bool:
        heartbeat, stop = self.context.heartbeat, self.context.stop
        while self._pull is not None and stop.signal is None:
            self._pull = self._exchange(self._compute_gradient(self._pull))
            if heartbeat.message.stage == "connected":
                heartbeat.set_stage("first update done")
        self.update_log.send()
        return stop.signal is None

    def _exchange(self, push: Push | None) -> Pull | None:
        with self.context.waits.on_peers():
            self._link.send(push)
            return self._link.receive()

    def _compute_gradient(self, pull: Pull) -> Push:
        model, normalizer, run = self.model, self.model.get_vec_normalize_env(), self.context.run
        gradients.set_flat_weights(model, torch.from_numpy(pull.weights))
        gradients.set_flat_buffers(model, pull.buffers)
        statistics.set_moments(normalizer, pull.moments)
        self.steps = pull.steps
        self.collect()
        start = time.perf_counter()
        found: list[torch.Tensor] = []
        if isinstance(model, FastA2C):
            model.store_gradient()
            found.append(gradients.flat_gradient(model))
        else:
            with gradients.intercepting(model, found.append):
                model.train()
        self.after_update(time.perf_counter() - start)
        recorded = self.update_log.name_to_value.items()
        return Push(
            gradient=found[0].cpu().numpy(),
            version=pull.version,
            steps=self.steps - pull.steps,
            base=pull.moments,
            seen=statistics.seen_since(pull.moments, statistics.moments(normalizer)),
            losses={name: value for name, value in recorded if name.endswith("loss")},
            log_sizes={log_name(run, path): size for path, size in self.log_sizes().items()},
            buffers=gradients.flat_buffers(model),
            env_state=self.env_state(),
        )
