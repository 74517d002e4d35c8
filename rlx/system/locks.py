"""Locks that end with the process that holds them."""

import fcntl
from pathlib import Path

from filelock import FileLock, Timeout

from rlx.errors import InputError


def acquire(lock_path: Path, busy_message: str, patience: float = 0.0) -> FileLock:
    """Take a lock, or raise `busy_message` if it is still held after `patience` seconds."""
    # The lock file is never deleted: that would let a second holder in beside the first.
    lock = FileLock(lock_path, thread_local=False)
    try:
        lock.acquire(timeout=patience)
    except Timeout:
        raise InputError(busy_message) from None
    return lock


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
