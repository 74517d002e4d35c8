"""How many cores this process may use."""

import contextlib
import os

from rlx.system import cgroups

# Set by a parent that shares its cores out among ranks or the jobs of a sweep.
CORES_VARIABLE = "RLX_CORES"
# A job's place among those of a sweep that run side by side, from 0.
SLOT_VARIABLE = "RLX_SLOT"
# Set where GOMP_SPINCOUNT is rlx's choice for this machine, and not the user's.
OWN_SPINNING_VARIABLE = "RLX_SPINS_BRIEFLY"


def available_cores() -> int:
    """The cores that this process may use, after affinity, quotas and its parent's limit."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    # Not every cluster binds a job to its cores.
    for name in CORES_VARIABLE, "SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE":
        with contextlib.suppress(KeyError, ValueError):
            limits.append(int(os.environ[name]))
    # A container sees all of its host's cores, whatever its quota.
    limits += cgroups.core_limits()
    return max(1, min(limits))


def cores_are_busy() -> bool:
    """Whether other programs are using half a core or more of those that this process may use."""
    import psutil

    loads = psutil.cpu_percent(interval=0.1, percpu=True)
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
    return bool(sum(load for core, load in enumerate(loads) if core in own) >= 50)


def brief_spinning() -> dict[str, str]:
    """The environment under which torch's idle threads give up their cores soon.

    It counts when torch is imported. Spinning for milliseconds, as they otherwise do, is a tenth
    faster on free cores, but many times slower on shared ones.
    """
    own = {"GOMP_SPINCOUNT": "2000", OWN_SPINNING_VARIABLE: "1"}
    return {} if "GOMP_SPINCOUNT" in os.environ else own


def cores_for_children(processes: int) -> dict[str, str]:
    """The environment that gives one of `processes` children its share."""
    return {CORES_VARIABLE: str(max(1, available_cores() // processes))}
