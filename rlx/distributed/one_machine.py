"""Sums over ranks that share a machine, through Unix sockets and shared memory.

Each gloo message passes through two more threads. That takes a millisecond when the ranks keep
every core busy, which is several times a small network's whole minibatch.
"""

import contextlib
import mmap
import os
import select
import socket
import tempfile
import time
from typing import BinaryIO

import numpy as np
import torch.distributed as dist

# A longer array goes through shared memory, which saves copies but takes a second round trip.
_MAX_SOCKET_BYTES = 1 << 16
# Each rank has this much shared memory. A longer array is summed in pieces.
_PIECE_BYTES = 1 << 20
# A rank polls for this long before it sleeps, because waking it takes as long as a sum.
_SPIN_SECONDS = 0.002


class LocalRanks:
    """One rank's connection to the others. Rank 0 has a socket to each, and they have one to it.

    Ranks only ever wait on those sockets, so a rank that dies causes a ConnectionError.
    """

    def __init__(self, rank: int, size: int, peers: list[socket.socket]) -> None:
        self._rank, self._size, self._peers = rank, size, peers
        self._token = np.zeros(1, np.uint8)
        if rank == 0:
            file = _anonymous_file()
            file.truncate((size + 1) * _PIECE_BYTES)
            for peer in peers:
                socket.send_fds(peer, [b"m"], [file.fileno()])
        else:
            if not (descriptors := socket.recv_fds(peers[0], 1, 1)[1]):
                raise ConnectionError("a rank has closed its connection")
            file = os.fdopen(descriptors[0], "r+b")
        with file:
            memory = mmap.mmap(file.fileno(), 0)
        # A row for each rank's terms, and a last row for their sum.
        self._rows = np.frombuffer(memory, np.uint8).reshape(size + 1, _PIECE_BYTES)

    def sum_in_place(self, values: np.ndarray) -> None:
        """Replace contiguous `values` with their sum, added up in the order of the ranks."""
        if values.nbytes <= _MAX_SOCKET_BYTES:
            self._sum_through_sockets(values)
            return
        values, length = values.reshape(-1), _PIECE_BYTES // values.itemsize
        for start in range(0, len(values), length):
            self._sum_through_memory(values[start : start + length])

    def _sum_through_sockets(self, values: np.ndarray) -> None:
        """Rank 0 adds up the values, and sends the sum back."""
        if self._rank != 0:
            self._peers[0].sendall(values.data)
            _receive_into(values, self._peers[0])
            return
        received = np.empty_like(values)
        for peer in self._peers:
            _receive_into(received, peer)
            values += received
        for peer in self._peers:
            peer.sendall(values.data)

    def _sum_through_memory(self, values: np.ndarray) -> None:
        """Each rank adds up one share of the values, and copies the other ranks' sums."""
        rank, size = self._rank, self._size
        rows = self._rows.view(values.dtype)[:, : len(values)]
        start, end = len(values) * rank // size, len(values) * (rank + 1) // size
        rows[rank, :start], rows[rank, end:] = values[:start], values[end:]
        self._barrier()

        terms = list(rows[:size, start:end])
        terms[rank], total = values[start:end], rows[size, start:end]
        np.add(terms[0], terms[1], out=total)
        for term in terms[2:]:
            total += term
        self._barrier()
        # Nobody writes the next sum until all ranks have passed another barrier.
        values[:] = rows[size]

    def _barrier(self) -> None:
        # The system calls also make each rank's writes to the memory visible to the others.
        self._sum_through_sockets(self._token)


def connect_local_ranks(rank: int, size: int) -> LocalRanks | None:
    """Connect the ranks of torch's default group. Return None if rank 0 cannot listen."""
    peers = []
    with (
        tempfile.TemporaryDirectory(prefix="rlx-") as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        address = [""]
        if rank == 0:
            with contextlib.suppress(OSError):  # such as a path that is too long for a socket
                listener.bind(f"{folder}/ranks")
                listener.listen()
                address = [listener.getsockname()]
        dist.broadcast_object_list(address)
        if not address[0]:
            return None
        for other in range(1, size):
            if rank == other:
                peers.append(socket.socket(socket.AF_UNIX))
                peers[0].connect(address[0])
            dist.barrier()
            if rank == 0:
                peers.append(listener.accept()[0])
    return LocalRanks(rank, size, peers)


def _anonymous_file() -> BinaryIO:
    """Open a file without a name, so that no crash can leave it behind."""
    if hasattr(os, "memfd_create"):  # On Linux it then needs no room in /dev/shm or on a disk.
        return os.fdopen(os.memfd_create("rlx-ranks"), "r+b")
    return tempfile.TemporaryFile()


def _receive_into(values: np.ndarray, peer: socket.socket) -> None:
    poller, deadline = select.poll(), time.perf_counter() + _SPIN_SECONDS
    poller.register(peer, select.POLLIN)
    while not poller.poll(0) and time.perf_counter() < deadline:
        os.sched_yield()  # The rank that is awaited may need this core.
    remaining = values.data.cast("B")
    while remaining:
        if not (count := peer.recv_into(remaining)):
            raise ConnectionError("a rank has closed its connection")
        remaining = remaining[count:]
