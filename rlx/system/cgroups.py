"""The limits that a container, SLURM or systemd has put on this process's control group.

joblib and psutil read only the root group, which is a container's own but not a job's.
"""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIP, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_limits() -> Iterator[int]:
    """Each limit on the bytes of memory."""
    for group in _groups("memory"):
        for name in "memory.max", "memory.limit_in_bytes":
            with contextlib.suppress(OSError, ValueError):
                yield int((group / name).read_text())


def core_limits() -> Iterator[int]:
    """Each quota of processor time, in whole cores."""
    for group in _groups("cpu"):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with contextlib.suppress(OSError, ValueError):
                words = [word for name in names for word in (group / name).read_text().split()]
                quota, period = map(int, words)
                if quota > 0:
                    yield math.ceil(quota / period)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, whose limits all apply."""
    try:
        lines = _MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        # Version 2 has one tree, and names no controller. Version 1 has a tree for each.
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            tree = _MOUNT / controller if controllers else _MOUNT
            yield from (tree / each for each in (group, *group.parents))
