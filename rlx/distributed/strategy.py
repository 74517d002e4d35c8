"""How a rank turns its rollout into an update: alone, or together with others."""

import contextlib
import datetime
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rlx.system.stalls import StallWatch

# The supervisor tells a slow rank from a dead one, which a time limit here could not.
NO_TIMEOUT = datetime.timedelta(days=7)
# SB3 ends an update once the KL divergence passes this multiple of target_kl.
KL_MARGIN = 1.5


class PeerLost(Exception):
    """Another rank has gone. The supervisor says which, and what happens next."""


class PeerWaits:
    """Accounts for the time spent waiting on other ranks."""

    def __init__(self, stalls: StallWatch | None = None) -> None:
        self.seconds = 0.0
        self.since: float | None = None
        self._stalls = stalls or StallWatch()

    @contextlib.contextmanager
    def on_peers(self) -> Iterator[None]:
        """Time a wait for other ranks, and raise PeerLost if one has gone."""
        self.since = start = time.perf_counter()
        try:
            with self._stalls.paused():
                yield
        except (RuntimeError, ConnectionError) as error:
            raise PeerLost(str(error)) from None
        finally:
            self.seconds += time.perf_counter() - start
            self.since = None


class Strategy:
    """The strategy of a single process, and the interface of the others."""

    rank, size = 0, 1

    def connect(self) -> None:
        """Wait until all ranks can talk to each other."""

    def use_device(self, device: torch.device) -> None:
        """Get ready for tensors on the kind of device that all ranks have chosen."""

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        """The sum of `values` over the ranks that train in step."""
        return values

    def average_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        """Replace a flat gradient with its mean over the ranks that train in step."""
        return gradient

    def any(self, *flags: bool) -> tuple[bool, ...]:
        """For each flag, whether any rank has raised it."""
        return flags

    def barrier(self) -> None:
        """Wait until every rank has come this far."""
        self.any(False)

    def broadcast_parameters(self, module: torch.nn.Module) -> None:
        """Give every rank the weights and buffers of rank 0."""

    def update(self, model: Any) -> None:
        """Learn from the rollout that an on-policy model has just collected."""
        model.train()
