"""Sums of small arrays over the ranks of one machine, through Unix sockets.

Each message of gloo's passes through two more threads, which takes a millisecond where the ranks
keep every core busy. That is several times a small network's whole minibatch.
"""

import contextlib
import socket
import tempfile

import numpy as np
import torch.distributed as dist


class LocalSum:
    """The first rank has a socket to each of the others, and adds their values in turn."""

    def __init__(self, rank: int, peers: list[socket.socket]) -> None:
        self._rank, self._peers = rank, peers

    def __call__(self, values: np.ndarray) -> None:
        """Replace contiguous `values` with their sum."""
        if self._rank:
            self._peers[0].sendall(values.data)
            _receive(self._peers[0], values)
            return
        theirs = np.empty_like(values)
        for peer in self._peers:
            _receive(peer, theirs)
            values += theirs
        for peer in self._peers:
            peer.sendall(values.data)


def connect_locally(rank: int, size: int) -> LocalSum | None:
    """The ranks of one machine call this together. None, for all, if the first cannot listen."""
    peers: list[socket.socket] = []
    with (
        tempfile.TemporaryDirectory(prefix="rlx-") as folder,
        socket.socket(socket.AF_UNIX) as listener,
    ):
        address = [""]
        if rank == 0:
            with contextlib.suppress(OSError):  # Such as a path that is too long for a socket.
                listener.bind(f"{folder}/ranks")
                listener.listen()
                address = [listener.getsockname()]
        dist.broadcast_object_list(address)
        if not address[0]:
            return None
        for turn in range(1, size):
            if rank == turn:
                peers.append(socket.socket(socket.AF_UNIX))
                peers[0].connect(address[0])
            dist.barrier()
            if rank == 0:
                peers.append(listener.accept()[0])
    return LocalSum(rank, peers)


def _receive(peer: socket.socket, values: np.ndarray) -> None:
    rest = values.data.cast("B")
    while rest:
        if not (count := peer.recv_into(rest)):
            raise ConnectionError("a rank has closed its connection")
        rest = rest[count:]
