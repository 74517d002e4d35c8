"""The ranks that train in step. One process is a team of one."""

import contextlib
import datetime
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

# The supervisor tells a slow rank from a dead one, which a time limit here could not.
NO_TIMEOUT = datetime.timedelta(days=7)


class PeerLost(Exception):
    """Another rank has gone. The supervisor says which, and what happens next."""


class Waits:
    """Accounts for the time spent waiting on other ranks."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self.since: float | None = None

    @contextlib.contextmanager
    def on_peers(self) -> Iterator[None]:
        self.since = start = time.perf_counter()
        try:
            yield
        except RuntimeError as error:
            raise PeerLost(str(error)) from None
        finally:
            self.seconds += time.perf_counter() - start
            self.since = None


class Team:
    def __init__(self, waits: Waits, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self._waits = rank, size, waits

    def join(self, store: Path, device: torch.device) -> None:
        if self.size > 1:
            with self._waits.on_peers():
                dist.init_process_group(
                    "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
                    store=dist.FileStore(str(store), -1),
                    rank=self.rank,
                    world_size=self.size,
                    timeout=NO_TIMEOUT,
                )

    def sum_in_place(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            with self._waits.on_peers():
                dist.all_reduce(tensor)
        return tensor

    def total(self, values: np.ndarray) -> np.ndarray:
        return self.sum_in_place(torch.tensor(values, dtype=torch.float64)).numpy()

    def any(self, *flags: bool) -> tuple[bool, ...]:
        """For each flag, whether any rank has raised it."""
        if self.size == 1:
            return flags
        return tuple((self.total(np.array(flags)) > 0).tolist())

    def barrier(self) -> None:
        self.any(False)

    def take_first_ranks(self, module: torch.nn.Module) -> None:
        """Give every rank the weights of rank 0."""
        if self.size > 1:
            with self._waits.on_peers():
                for tensor in module.state_dict().values():
                    dense = tensor.contiguous()
                    dist.broadcast(dense, 0)
                    tensor.copy_(dense)
