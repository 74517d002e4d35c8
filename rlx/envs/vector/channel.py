"""Messages between a trainer and a worker, never awaited without a limit."""

import pickle
import socket
import struct
from collections.abc import Callable
from typing import Any

from rlx.system.clock import AwakeClock

_LENGTH = struct.Struct("<Q")
_POLL_SECONDS = 0.2


class Channel:
    """Unlike multiprocessing's pipes, it also times out in the middle of a message.

    A `timeout` counts only the seconds for which this process itself was running.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._socket.settimeout(_POLL_SECONDS)

    def send(self, message: Any, timeout: float = float("inf")) -> None:
        """Send any picklable message."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._transfer(self._socket.send, memoryview(_LENGTH.pack(len(body)) + body), timeout)

    def receive(self, timeout: float = float("inf")) -> Any:
        """Wait for the next message."""
        header = bytearray(_LENGTH.size)
        self._transfer(self._socket.recv_into, memoryview(header), timeout)
        body = bytearray(_LENGTH.unpack(header)[0])
        self._transfer(self._socket.recv_into, memoryview(body), timeout)
        return pickle.loads(body)

    def close(self) -> None:
        """Close this end."""
        self._socket.close()

    def _transfer(self, move: Callable[[Any], int], rest: memoryview, timeout: float) -> None:
        silence = None
        while rest:
            try:
                moved = move(rest)
            except TimeoutError:
                silence = silence or AwakeClock(_POLL_SECONDS)
                if silence.now() >= timeout:
                    raise
                continue
            if not moved:
                raise ConnectionResetError
            rest = rest[moved:]
