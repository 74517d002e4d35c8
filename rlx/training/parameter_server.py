"""Asynchronous training: the strategies of a parameter server and of its workers."""

import logging
import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from rlx.algorithms.sb3.agents import OnPolicyAgent
from rlx.distributed import gradients, statistics
from rlx.distributed.links import Link, Pull, Push, ServerLinks
from rlx.runs.logs import log_name
from rlx.runs.ranks import Heartbeat
from rlx.system.clock import ChangeTimer
from rlx.training.context import RankContext, Stopwatch
from rlx.training.envs import LocalEnvs
from rlx.training.metrics import Metrics, check_losses
from rlx.training.strategies import SingleProcess, Strategy

log = logging.getLogger(__name__)


@dataclass
class RemoteEnvs:
    """What a parameter server has heard about its workers' environments. It implements `Envs`."""

    global_step: int = 0
    latest_env_state: bytes | None = None
    latest_log_sizes: dict[Path, int] = field(default_factory=dict)

    def env_state(self) -> bytes | None:
        return self.latest_env_state

    def log_sizes(self) -> dict[Path, int]:
        return self.latest_log_sizes

    def fill_heartbeat(self, heartbeat: Heartbeat) -> None:
        heartbeat.steps = self.global_step

    def record_time(self, stopwatch: Stopwatch, seconds_collecting: float | None) -> None:
        stopwatch.seconds["waiting for gradients"] += seconds_collecting or 0.0

    def close_early(self) -> bool:
        return False


class Server(Strategy):
    """A parameter server. It has no environments, and applies the gradients that workers push.

    A worker waits for the update that its gradient goes into, so it never races ahead.
    """

    envs: RemoteEnvs

    def __init__(self, context: RankContext, agent: OnPolicyAgent) -> None:
        config, n_workers = context.config, context.config.hardware.world_size
        assert config.gradients_per_update != "all"
        self.context, self.agent, self.envs = context, agent, RemoteEnvs()
        self._gradients_per_update = config.gradients_per_update
        # Workers of equal speed are about n_workers / gradients_per_update updates behind.
        default = 4 * math.ceil(n_workers / self._gradients_per_update)
        self._max_staleness = default if config.max_staleness == "auto" else config.max_staleness
        self._links = ServerLinks(context.store, n_workers)
        self._pushes: dict[int, Push] = {}  # for the next update, by worker
        self._received = [0] * n_workers
        self._dropped = self._total_staleness = 0
        self._silences = [ChangeTimer() for _ in range(n_workers)]
        context.heartbeat.each_tick(self._report_silences)

    def collect(self) -> bool:
        self._pushes = {}
        while len(self._pushes) < self._gradients_per_update:
            with self.context.heartbeat.stalls.paused():
                worker, push = self._links.inbox.get()
            if push is not None and self._accept(worker, push):
                self._pushes[worker] = push
            else:
                self._links.answer(worker, self._current_weights())
        return True

    def update(self) -> None:
        agent, pushes = self.agent, list(self._pushes.values())
        staleness = np.mean([agent.n_updates - push.version for push in pushes])
        agent.set_global_step(self.envs.global_step)
        agent.apply_gradient(torch.from_numpy(sum(push.gradient for push in pushes) / len(pushes)))
        gradients.set_flat_buffers(agent.model, np.mean([push.buffers for push in pushes], axis=0))
        has_ended = self.envs.global_step >= self.context.end_step
        answer = None if has_ended else self._current_weights()
        for worker in self._pushes:
            self._links.answer(worker, answer)
        scalars = {"server/staleness": staleness, "server/dropped": self._dropped}
        for name, value in (pushes[-1].losses | scalars).items():
            agent.model.logger.record(name, value)

    def end_training(self) -> None:
        absent = [str(worker) for worker, count in enumerate(self._received) if not count]
        if absent and any(self._received):
            log.warning(
                "Training ended before a gradient came from rank %s. "
                "gradients_per_update=%s waits for every rank.",
                " or ".join(absent),
                len(self._received),
            )

    def log_summary(self) -> None:
        """Log how many gradients came, and how stale they were."""
        received = sum(self._received)
        log.info(
            "Server: %s gradients, mean staleness %.2f updates, %s dropped as staler than %s.",
            received,
            self._total_staleness / max(received, 1),
            self._dropped,
            self._max_staleness,
        )

    def _accept(self, worker: int, push: Push) -> bool:
        """Take note of a worker's rollout. Return whether its gradient is recent enough to use."""
        # The steps were taken and logged, whether or not the gradient is used.
        self.envs.global_step += push.steps
        self.envs.latest_env_state = push.env_state
        for name, size in push.log_sizes.items():
            self.envs.latest_log_sizes[self.context.run.path / name] = size
        current = statistics.moments(self.agent.normalizer)
        moments = statistics.add_sums(current, push.base_moments, push.sums)
        statistics.set_moments(self.agent.normalizer, moments)
        staleness = self.agent.n_updates - push.version
        self._received[worker] += 1
        self._total_staleness += staleness
        self._dropped += staleness > self._max_staleness
        return staleness <= self._max_staleness

    def _current_weights(self) -> Pull:
        return Pull(
            weights=gradients.flat_weights(self.agent.model).numpy(),
            buffers=gradients.flat_buffers(self.agent.model),
            version=self.agent.n_updates,
            global_step=self.envs.global_step,
            elapsed=self.context.elapsed,
            moments=statistics.moments(self.agent.normalizer),
        )

    def _report_silences(self) -> None:
        """Tell the supervisor, through the heartbeat, for how long each worker has been silent."""
        self.context.heartbeat.message.unheard = {
            str(worker): self._silences[worker].seconds(turn)
            for worker, turn in enumerate(self._links.turns)
        }


class Worker(SingleProcess):
    """A parameter server's worker. It computes gradients, and the server applies and saves them."""

    agent: OnPolicyAgent
    burst_seconds = 0.0

    def __init__(
        self, context: RankContext, agent: OnPolicyAgent, envs: LocalEnvs, metrics: Metrics
    ) -> None:
        """Connect to the server, and take over its step count and its clock."""
        super().__init__(context, agent, envs)
        self._metrics = metrics
        with context.waits.on_peers():
            self._link = Link(context.store, context.rank, is_server=False)
        self._pull = self._exchange(None)
        assert self._pull is not None
        envs.global_step = self._pull.global_step
        context.set_elapsed(self._pull.elapsed)

    def collect(self) -> bool:
        agent, pull = self.agent, self._pull
        if pull is None:
            return False
        gradients.set_flat_weights(agent.model, torch.from_numpy(pull.weights))
        gradients.set_flat_buffers(agent.model, pull.buffers)
        statistics.set_moments(agent.normalizer, pull.moments)
        self.envs.global_step = pull.global_step
        agent.collect()
        agent.set_global_step(self.envs.global_step)
        return True

    def update(self) -> None:
        agent, envs, pull, logger = self.agent, self.envs, self._pull, self._metrics.update_logger
        assert pull is not None
        gradient = agent.compute_gradient()
        check_losses(logger)  # before a NaN reaches the server
        self._metrics.write_if_due()
        log_sizes = envs.log_sizes() | self._metrics.log_sizes()
        push = Push(
            gradient=gradient.cpu().numpy(),
            buffers=gradients.flat_buffers(agent.model),
            version=pull.version,
            steps=envs.global_step - pull.global_step,
            base_moments=pull.moments,
            sums=statistics.sums_since(pull.moments, statistics.moments(agent.normalizer)),
            losses={key: x for key, x in logger.name_to_value.items() if key.endswith("loss")},
            log_sizes={log_name(self.context.run, path): size for path, size in log_sizes.items()},
            env_state=envs.env_state(),
        )
        self._pull = self._exchange(push)

    def _exchange(self, push: Push | None) -> Pull | None:
        """Send a gradient, and return the server's weights, or None once training has ended."""
        with self.context.waits.on_peers():
            self._link.send(push)
            return self._link.receive()
