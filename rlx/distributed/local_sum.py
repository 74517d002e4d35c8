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
    """All ranks call this together. None, for all, unless each can reach the first's socket."""
    own = socket.socket(socket.AF_UNIX)
    peers: list[socket.socket] = []
    with tempfile.TemporaryDirectory(prefix="rlx-") as folder:
        address = [f"{folder}/ranks"]
        if rank == 0:
            with contextlib.suppress(OSError):  # Such as a path that is too long for a socket.
                own.bind(address[0])
                own.listen()
        dist.broadcast_object_list(address)
        for turn in range(1, size):
            reached = [rank == turn and _connects(own, address[0])]
            dist.broadcast_object_list(reached, src=turn)
            if not reached[0]:
                for each in own, *peers:
                    each.close()
                return None
            peers += [own.accept()[0]] if rank == 0 else []
    if rank == 0:
        own.close()
    return LocalSum(rank, peers or [own])


def _connects(own: socket.socket, address: str) -> bool:
    try:
        own.connect(address)
    except OSError:
        return False
    return True


def _receive(peer: socket.socket, values: np.ndarray) -> None:
    rest = values.data.cast("B")
    while rest:
        if not (count := peer.recv_into(rest)):
            raise ConnectionError("a rank has closed its connection")
        rest = rest[count:]
