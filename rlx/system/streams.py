"""Standard streams that cannot take a run down."""

import errno
import io
import os
import sys
from typing import Any


def open_closed_streams() -> None:
    """Point a closed standard stream at nothing. Else the next file to be opened becomes it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for descriptor, name in (1, "stdout"), (2, "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(descriptor, "w", closefd=False))  # noqa: SIM115


def outlive_readers() -> None:
    """Have `print` go on without an error once its reader, such as `head`, has left."""
    for name in "stdout", "stderr":
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__"):
            stream.flush()
            buffer = io.BufferedWriter(_Unread(stream.fileno(), "w", closefd=False))
            text = io.TextIOWrapper(
                buffer, stream.encoding, "backslashreplace", line_buffering=True
            )
            setattr(sys, name, text)


class _Unread(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
        with open(os.devnull, "wb") as nothing:
            os.dup2(nothing.fileno(), self.fileno())
        return len(data)
