"""The connections between a parameter server and its workers.

Each is a gloo group of two, so that a worker that dies or freezes disturbs no other.
"""

import pickle
import queue
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from rlx.distributed.group import NO_TIMEOUT
from rlx.distributed.statistics import Moments

_SERVER, _WORKER = 0, 1


@dataclass(frozen=True)
class Push:
    """A worker's gradient, and what the server must know of the rollout behind it."""

    gradient: np.ndarray
    buffers: np.ndarray  # such as BatchNorm's running statistics
    version: int  # of the weights at which the gradient was computed
    steps: int  # of this rollout
    base_moments: list[Moments]  # the normaliser's statistics before the rollout
    sums: np.ndarray  # what the rollout has added to them
    losses: dict[str, float]
    log_sizes: dict[str, int]
    env_state: bytes | None


@dataclass(frozen=True)
class Pull:
    """The server's weights and statistics, as a worker receives them."""

    weights: np.ndarray
    buffers: np.ndarray
    version: int  # the number of updates so far
    global_step: int
    elapsed: float
    moments: list[Moments]


class Link:
    """One end of the connection between the server and one worker."""

    def __init__(self, store: Path, worker: int, *, is_server: bool) -> None:
        self._peer = _WORKER if is_server else _SERVER
        own_store = dist.PrefixStore(f"worker{worker}", dist.FileStore(str(store), -1))
        own_store.set_timeout(NO_TIMEOUT)
        self._group: Any = dist.ProcessGroupGloo(own_store, 1 - self._peer, 2, NO_TIMEOUT)

    def send(self, message: Any) -> None:
        """Send any picklable message, and wait until it has gone."""
        body = torch.frombuffer(bytearray(pickle.dumps(message, 5)), dtype=torch.uint8)
        for tensor in torch.tensor([len(body)]), body:
            self._group.send([tensor], self._peer, 0).wait()

    def receive(self) -> Any:
        """Wait for the next message."""
        length = torch.zeros(1, dtype=torch.int64)
        self._group.recv([length], self._peer, 0).wait()
        body = torch.empty(int(length), dtype=torch.uint8)
        self._group.recv([body], self._peer, 0).wait()
        return pickle.loads(body.numpy().data)


class ServerLinks:
    """The server's end of all links. A worker's first message is None: it only wants weights."""

    def __init__(self, store: Path, workers: int) -> None:
        self.inbox: queue.SimpleQueue[tuple[int, Push | None]] = queue.SimpleQueue()
        # How many answers each worker has had, or None while it waits for one.
        self.turns: list[int | None] = [0] * workers
        self._answers = [queue.SimpleQueue[Pull | None]() for _ in range(workers)]
        for worker in range(workers):
            threading.Thread(target=self._serve, args=(store, worker), daemon=True).start()

    def answer(self, worker: int, pull: Pull | None) -> None:
        """Send weights to a worker, or None to tell it that training is over."""
        self._answers[worker].put(pull)

    def _serve(self, store: Path, worker: int) -> None:
        try:
            link, turn = Link(store, worker, is_server=True), 0
            while True:
                message = link.receive()
                self.turns[worker] = None
                self.inbox.put((worker, message))
                pull = self._answers[worker].get()
                self.turns[worker] = turn = turn + 1
                link.send(pull)
        except RuntimeError:
            # The worker has gone, which the supervisor sees for itself.
            return
