"""Writing files so that a crash leaves no partial content, and reading users' text files."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

PARTIAL_PREFIX = ".partial-"
# What editors and spreadsheets save. In any other 8-bit encoding, keys and numbers read the same.
_ENCODINGS = "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"


def partial_path(path: Path) -> Path:
    """Return a hidden temporary name beside `path`.

    The name keeps the suffix, because many writers choose their format by it.
    """
    return path.with_name(f"{PARTIAL_PREFIX}{secrets.token_hex(4)}{path.suffix}")


@contextlib.contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds.

    If `durable`, the content reaches the disk before the rename.
    """
    partial = partial_path(path)
    try:
        yield partial
        if durable:
            sync_to_disk(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync_to_disk(path: Path) -> None:
    """Flush a file or folder to the disk, so that it survives a power cut."""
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
    """An unbuffered log file. Each record is appended completely or not at all."""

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
            # A full disk may have accepted part of the record. Remove that part.
            with contextlib.suppress(OSError):
                self._file.truncate(self.size)
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        self.size += written

    def close(self) -> None:
        """Close the file."""
        self._file.close()


def decode_text(data: bytes) -> str:
    """Return the text of a file, whichever editor or spreadsheet saved it."""
    import chardet

    encoding = chardet.detect(data, include_encodings=_ENCODINGS)["encoding"]
    return data.decode(encoding or "utf-8", "replace")
