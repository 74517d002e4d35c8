"""How much memory there is for this process and its children."""

import resource

import psutil

from rlx.errors import InputError
from rlx.system import cgroups


def memory_limit() -> int:
    """The bytes of RAM and swap, or the cap of a container, a job or a ulimit if that is lower."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    limits += cgroups.memory_limits()
    if (address_space := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        limits.append(address_space)
    return min(limits)


def require_memory(needed: float, purpose: str, remedy: str) -> None:
    """Raise if `needed` bytes are more than there are."""
    if needed > (limit := memory_limit()):
        raise InputError(
            f"{purpose} would need at least {needed / 1e9:,.1f} GB of memory, and "
            f"{limit / 1e9:,.1f} GB is all there is here. {remedy}"
        )
