"""Training through a parameter server: the server's side and a worker's."""

import logging
import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlx.agents.arguments import stock_class
from rlx.agents.build import build_model
from rlx.agents.iteration import Iterations
from rlx.agents.state import copy_progress, restore_attributes
from rlx.agents.threads import use_threads
from rlx.distributed import gradients, statistics
from rlx.distributed.links import Link, Pull, Push, Switchboard
from rlx.runs.recent import Recent
from rlx.runs.rewind import log_name
from rlx.system.clock import AwakeClock, Unchanged
from rlx.training.learner import Learner
from rlx.training.preflight import spaces_only
from rlx.training.seat import Seat

log = logging.getLogger(__name__)


class ParameterServer:
    """A worker waits for the update that its gradient goes into, and so never races ahead."""

    def __init__(self, seat: Seat) -> None:
        config = seat.config
        assert config.gradients_per_update != "all"
        self._seat, self._needed = seat, config.gradients_per_update
        workers = config.hardware.world_size
        # Workers of equal speed are about workers / K updates behind.
        usual = 4 * math.ceil(workers / self._needed)
        self._max_staleness = usual if config.max_staleness == "auto" else config.max_staleness
        self.model: Any = build_model(config, spaces_only(config), torch.device("cpu"))
        use_threads(1)
        self.steps = 0
        self.scalars: dict[str, float] = {}
        self._iterations = Iterations(self.model, config.total_timesteps)
        self._received = self._dropped = self._total_staleness = 0
        self._log_sizes: dict[Path, int] = {}
        self._switchboard = Switchboard(seat.store, workers)
        self._unheard = [Unchanged(AwakeClock()) for _ in range(workers)]
        seat.vitals.heartbeat.device = "cpu"
        seat.vitals.each_tick(self._fill_heartbeat)

    def advance(self, next_due: int) -> None:
        pushes: dict[int, Push] = {}
        while len(pushes) < self._needed:
            with self._seat.stopwatch.timing("waiting for gradients"):
                worker, push = self._switchboard.inbox.get()
            if push is not None and self._accept(push):
                pushes[worker] = push
            else:
                self._switchboard.answer(worker, self._pull())
        with self._seat.stopwatch.timing("learning"):
            staleness = [self.model._n_updates - push.version for push in pushes.values()]
            mean = torch.from_numpy(sum(push.gradient for push in pushes.values()) / len(pushes))
            self._iterations.set_steps(self.steps)
            self.model._update_learning_rate(self.model.policy.optimizer)
            gradients.apply_gradient(self.model, mean, self.model.max_grad_norm)
            self.model._n_updates += 1
            pull = self._pull() if self.steps < self._seat.config.total_timesteps else None
        for worker in pushes:
            self._switchboard.answer(worker, pull)
        self.scalars = pushes[worker].losses | {
            "server/staleness": sum(staleness) / len(staleness),
            "server/dropped": self._dropped,
        }

    def log_summary(self) -> None:
        log.info(
            "Server: %s gradients, mean staleness %.2f updates, %s dropped as staler than %s.",
            *(self._received, self._total_staleness / max(self._received, 1)),
            *(self._dropped, self._max_staleness),
        )

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "progress": copy_progress(self.model)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        restore_attributes(self.model, state["progress"])

    def log_sizes(self) -> dict[Path, int]:
        return dict(self._log_sizes)

    def flush_charts(self) -> None:
        """The chief keeps the server's charts."""

    def _accept(self, push: Push) -> bool:
        # Its steps were taken and logged, whether or not its gradient is used.
        self.steps += push.steps
        run, normalizer = self._seat.run, self.model.get_vec_normalize_env()
        self._log_sizes |= {run.path / name: size for name, size in push.log_sizes.items()}
        merged = statistics.merged(statistics.moments(normalizer), push.base, push.seen)
        statistics.set_moments(normalizer, merged)
        staleness = self.model._n_updates - push.version
        self._received += 1
        self._total_staleness += staleness
        self._dropped += staleness > self._max_staleness
        return bool(staleness <= self._max_staleness)

    def _pull(self) -> Pull:
        return Pull(
            gradients.flat_weights(self.model).numpy(),
            self.model._n_updates,
            self.steps,
            self._seat.vitals.clock.now(),
            statistics.moments(self.model.get_vec_normalize_env()),
        )

    def _fill_heartbeat(self) -> None:
        heartbeat = self._seat.vitals.heartbeat
        heartbeat.steps = self.steps
        heartbeat.unheard = {
            str(worker): self._unheard[worker].seconds(turn)
            for worker, turn in enumerate(self._switchboard.turns)
        }


def work_for_server(seat: Seat, learner: Learner) -> None:
    seat.vitals.reach("joining")
    with seat.waits.on_peers():
        link = Link(seat.store, seat.rank, is_server=False)
        link.send(None)
        pull = link.receive()
    seat.vitals.reach("connected")
    learner.steps = pull.steps
    seat.vitals.clock.set(pull.elapsed)
    learner.start_episodes()
    learner.get_ready(Recent(0, []))
    while pull is not None and seat.stop.signal is None:
        push = _compute_gradient(seat, learner, pull)
        with seat.waits.on_peers():
            link.send(push)
            pull = link.receive()
        if seat.vitals.heartbeat.stage == "connected":
            seat.vitals.reach("first update done")


def _compute_gradient(seat: Seat, learner: Learner, pull: Pull) -> Push:
    model, normalizer = learner.model, learner.model.get_vec_normalize_env()
    gradients.set_flat_weights(model, torch.from_numpy(pull.weights))
    statistics.set_moments(normalizer, pull.moments)
    learner.steps = pull.steps
    learner.collect()
    start = time.perf_counter()
    found: list[np.ndarray] = []
    with gradients.intercepting(model, lambda gradient: found.append(gradient.cpu().numpy())):
        stock_class(seat.config.algo).train(model)
    learner.after_update(time.perf_counter() - start)
    return Push(
        gradient=found[0],
        version=pull.version,
        steps=learner.steps - pull.steps,
        base=pull.moments,
        seen=statistics.seen_since(pull.moments, statistics.moments(normalizer)),
        losses={name: value for name, value in learner.scalars.items() if name.endswith("loss")},
        log_sizes={log_name(seat.run, path): size for path, size in learner.log_sizes().items()},
    )
