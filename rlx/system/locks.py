"""Locks that end with the process that holds them."""

import errno
import fcntl
import shlex
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from rlx.errors import InputError

REMEDY = "Put runs on a writable file system with flock (Lustre: mount with -o flock)."


class _HeldLock(FileLock):
    """A lock that is held already. filelock would count `with` as a second hold, and keep one."""

    def __enter__(self) -> Self:
        return self


def acquire(lock_path: Path, busy_message: str, patience: float = 0.0) -> FileLock:
    """Take a lock, or raise `busy_message` if it is still held after `patience` seconds.

    It is held until `release`, or until the end of a `with` block on it.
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
    """Raise if the file system cannot lock this file. filelock would take it for one in use."""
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
    """Whether a process holds a lock. It writes nothing, so read-only folders work."""
    try:
        with open(lock_path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return False
    return False
