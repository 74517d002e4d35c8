"""Process groups: the ranks that train in step, and the collective operations among them."""

import contextlib
import datetime
import functools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from rlx.distributed.one_machine import LocalRanks, connect_local_ranks
from rlx.system.clock import StallWatch

# The supervisor can tell a slow rank from a dead one, which a time limit here could not.
NO_TIMEOUT = datetime.timedelta(days=7)
# Above this size it is quicker for each rank to add up only a share, despite the second message.
_SMALL_TENSOR_BYTES = 1 << 19

T = TypeVar("T")


class PeerLost(Exception):
    """Another rank has gone. The supervisor says which, and decides what happens next."""


class PeerWaits:
    """The time that this rank spends waiting for other ranks."""

    def __init__(self, stalls: StallWatch | None = None) -> None:
        self.seconds = 0.0
        self.since: float | None = None  # the start of the wait that is under way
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


class ProcessGroup:
    """A group of one process, in which no operation has anything to do. Larger ones extend it."""

    rank = 0
    size = 1

    def connect(self) -> None:
        """Wait until all ranks can talk to each other."""

    def use_device(self, device: torch.device) -> None:
        """Prepare for tensors on the kind of device that all ranks have chosen."""

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of `values` over the ranks."""
        return values

    def average_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        """Replace a flat gradient with its mean over the ranks, and return it."""
        return gradient

    def any(self, *flags: bool) -> tuple[bool, ...]:
        """Return, for each flag, whether it is true on any rank."""
        return flags

    def barrier(self) -> None:
        """Wait until every rank has come this far."""
        self.any(False)

    def broadcast_parameters(self, module: torch.nn.Module) -> None:
        """Give every rank the weights and buffers of rank 0."""

    def broadcast(self, value: T) -> T:
        """Return rank 0's `value`, which is anything that can be pickled."""
        return value


SINGLE_PROCESS = ProcessGroup()


class TorchProcessGroup(ProcessGroup):
    """Several ranks, connected by torch.distributed: gloo for the CPU, and NCCL for GPUs."""

    def __init__(self, rank: int, size: int, store: Path, waits: PeerWaits, nodes: int = 1) -> None:
        """`store` is the file through which the ranks find each other."""
        self.rank, self.size = rank, size
        self._store, self._waits, self._nodes = store, waits, nodes
        self._nccl_group: dist.ProcessGroup | None = None
        self._local_ranks: LocalRanks | None = None

    def connect(self) -> None:
        with self._waits.on_peers():
            dist.init_process_group(
                "gloo",
                store=dist.FileStore(str(self._store), -1),
                rank=self.rank,
                world_size=self.size,
                timeout=NO_TIMEOUT,
            )
            if self._nodes == 1 and self.size > 1:
                self._local_ranks = connect_local_ranks(self.rank, self.size)

    def use_device(self, device: torch.device) -> None:
        if device.type == "cuda":
            with self._waits.on_peers():
                self._nccl_group = dist.new_group(backend="nccl", timeout=NO_TIMEOUT)

    def all_reduce(self, values: np.ndarray) -> np.ndarray:
        return self._sum_in_place(torch.tensor(values, dtype=torch.float64)).numpy()

    def average_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        return self._sum_in_place(gradient).div_(self.size)

    def any(self, *flags: bool) -> tuple[bool, ...]:
        return tuple((self.all_reduce(np.array(flags)) > 0).tolist())

    def broadcast_parameters(self, module: torch.nn.Module) -> None:
        with self._waits.on_peers():
            for tensor in module.state_dict().values():
                dense = tensor.cpu().contiguous()
                dist.broadcast(dense, 0)
                tensor.copy_(dense)

    def broadcast(self, value: T) -> T:
        values = [value]
        with self._waits.on_peers():
            dist.broadcast_object_list(values, 0)
        return values[0]

    def _sum_in_place(self, tensor: torch.Tensor) -> torch.Tensor:
        with self._waits.on_peers():
            if tensor.is_cuda:
                dist.all_reduce(tensor, group=self._nccl_group)
                # NCCL only queues the sum. A later wait for it would look like this rank's stall.
                torch.cuda.synchronize(tensor.device)
            elif self._local_ranks:
                self._local_ranks.sum_in_place(tensor.numpy())
            else:
                self._sum_through_gloo(tensor)
        return tensor

    def _sum_through_gloo(self, tensor: torch.Tensor) -> None:
        """Add in the order of the ranks, as on one machine, so that a resume is exact anywhere."""
        if tensor.nbytes <= _SMALL_TENSOR_BYTES:
            parts = [torch.empty_like(tensor) for _ in range(self.size)]
            dist.all_gather(parts, tensor)
            tensor.copy_(functools.reduce(torch.add, parts))
        elif self.size == 2:  # gloo's own order does not matter to a sum of two terms.
            dist.all_reduce(tensor)
        else:
            flat = tensor.view(-1)
            shares = torch.nn.functional.pad(flat, (0, -len(flat) % self.size)).view(self.size, -1)
            terms = torch.empty_like(shares)
            dist.all_to_all_single(terms, shares)
            total = functools.reduce(torch.Tensor.add_, terms)
            dist.all_gather_into_tensor(shares.view(-1), total)
            flat.copy_(shares.view(-1)[: len(flat)])
