"""File locks that are released when the process that holds them dies."""

import errno
import fcntl
import shlex
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from rlx.errors import InputError

REMEDY = "Put runs on a writable file system with flock (Lustre: mount with -o flock)."


class _HeldLock(FileLock):
    """A lock that is already acquired. `with` only releases it, instead of acquiring it again."""

    def __enter__(self) -> Self:
        return self


def acquire(lock_path: Path, busy_message: str, patience: float = 0.0) -> FileLock:
    """Acquire a lock, or raise InputError(busy_message) after waiting `patience` seconds.

    The lock is held until `release`, or until the end of a `with` block on it.
    """
    check_locking(lock_path)
    # The lock file is never deleted: that would let a second holder in beside the first.
    lock = _HeldLock(lock_path, thread_local=False)
    try:
        lock.acquire(timeout=patience)
    except Timeout:
        raise InputError(busy_message) from None
    return lock


def check_locking(lock_path: Path) -> None:
    """Raise InputError if the file cannot be locked. filelock would report it as busy."""
    try:
        with open(lock_path, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            folder = shlex.quote(str(lock_path.parent))
            raise InputError(
                f"Cannot write to {lock_path} ({error.strerror}). Make the folder, or a copy of "
                f"it, writable: chmod -R u+w {folder}"
            ) from None
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise InputError(
                f"Files in {lock_path.parent} cannot be locked ({error.strerror}). {REMEDY}"
            ) from None


def is_held(lock_path: Path) -> bool:
    """Return True if a process holds the lock. This writes nothing, so read-only folders work."""
    try:
        with open(lock_path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return False
    return False
