"""The cores and memory that this process may use."""

import contextlib
import ctypes
import math
import os
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

from rlx.errors import InputError

# Set by a parent that divides its cores among ranks, or among the jobs of a sweep.
CORES_VARIABLE = "RLX_CORES"
# A job's index among the jobs of a sweep that run at the same time, from 0.
SLOT_VARIABLE = "RLX_SLOT"
# Set if GOMP_SPINCOUNT was chosen by rlx for this machine, and not by the user.
OWN_SPINNING_VARIABLE = "RLX_SPINS_BRIEFLY"

_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_MOUNT = Path("/sys/fs/cgroup")
# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def available_cores() -> int:
    """Return the number of cores to use, given affinity, quotas and the parent's limit."""
    limits = [len(_allowed_cores()), *_cgroup_core_limits()]
    # Not every cluster binds a job to its cores.
    for name in CORES_VARIABLE, "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE":
        with contextlib.suppress(KeyError, ValueError):
            limits.append(int(os.environ[name]))
    return max(1, min(limits))


def cores_are_busy() -> bool:
    """Return True if other programs use half a core or more of this process's cores."""
    import psutil

    loads, allowed = psutil.cpu_percent(interval=0.1, percpu=True), _allowed_cores()
    return bool(sum(load for core, load in enumerate(loads) if core in allowed) >= 50)


def core_share_variables(processes: int) -> dict[str, str]:
    """Return the environment variables that give one of `processes` children its cores."""
    return {CORES_VARIABLE: str(max(1, available_cores() // processes))}


def short_spin_variables() -> dict[str, str]:
    """Return the environment variables that make torch's idle threads give up their cores soon.

    They must be set before torch is imported. By default the threads spin for milliseconds, which
    is a tenth faster on free cores, but many times slower on shared ones.
    """
    if "GOMP_SPINCOUNT" in os.environ:
        return {}
    return {"GOMP_SPINCOUNT": "2000", OWN_SPINNING_VARIABLE: "1"}


def memory_limit() -> int:
    """Return the bytes of RAM and swap, or the limit of a container, job or ulimit if lower."""
    import psutil

    limits = [psutil.virtual_memory().total + psutil.swap_memory().total, *_cgroup_memory_limits()]
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        limits.append(address_space)
    return min(limits)


def require_memory(needed: float, purpose: str, remedy: str) -> None:
    """Raise InputError if `needed` bytes exceed the memory limit."""
    if needed > (limit := memory_limit()):
        raise InputError(
            f"{purpose} would need at least {needed / 1e9:,.1f} GB of memory, and "
            f"{limit / 1e9:,.1f} GB is all there is here. {remedy}"
        )


def keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the kernel, only to fault it in again.

    This cannot be undone, so call it only in rlx's own processes.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def _allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _cgroup_memory_limits() -> Iterator[int]:
    """Yield each control group's limit on memory, in bytes."""
    for group in _cgroups("memory"):
        for name in "memory.max", "memory.limit_in_bytes":
            with contextlib.suppress(OSError, ValueError):
                yield int((group / name).read_text())


def _cgroup_core_limits() -> Iterator[int]:
    """Yield each control group's quota of processor time, in whole cores.

    `loky.cpu_count` reads only the root group. That is right in a container, but it misses the
    quota of a SLURM job or a systemd unit.
    """
    for group in _cgroups("cpu"):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with contextlib.suppress(OSError, ValueError):
                words = [word for name in names for word in (group / name).read_text().split()]
                quota, period = map(int, words)
                if quota > 0:
                    yield math.ceil(quota / period)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and its ancestors. All limits apply."""
    try:
        lines = _CGROUP_MEMBERSHIP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        # cgroup v2 has one tree, and names no controller. v1 has a tree for each controller.
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            tree = _CGROUP_MOUNT / controller if controllers else _CGROUP_MOUNT
            yield from (tree / folder for folder in (group, *group.parents))
