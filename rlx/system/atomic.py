"""Writing files so that they are whole or absent, whenever the writer dies."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

PARTIAL_PREFIX = ".partial-"


def partial_path(path: Path) -> Path:
    """A hidden name beside `path`. It keeps the suffix, from which writers pick their format."""
    return path.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(4)}{path.suffix}")


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds."""
    partial = partial_path(path)
    try:
        yield partial
        if durable:
            sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Have a file or folder reach the disk, so that it survives a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Some network file systems cannot sync a folder.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)


class AppendOnlyFile:
    """A log to which each record is added whole and at once, or not at all."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = open(path, "ab", buffering=0)  # noqa: SIM115
        self.size = os.fstat(self._file.fileno()).st_size

    def write(self, record: bytes) -> None:
        """Append one record."""
        written = 0
        try:
            while written < len(record):
                written += self._file.write(record[written:])
        except OSError as error:
            # A full disk takes part of a record; leave none of it.
            with contextlib.suppress(OSError):
                self._file.truncate(self.size)
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        self.size += written

    def close(self) -> None:
        """Close the file."""
        self._file.close()
