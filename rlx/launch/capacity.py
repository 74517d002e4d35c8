"""Refusing more processes, environments or files than this machine can hold."""

import resource

from rlx.config.environments import family_of
from rlx.config.hyperparameters import uses_her
from rlx.config.schema import TrainConfig
from rlx.errors import InputError
from rlx.system.resources import require_memory

# The least that each takes for itself, beside the libraries that all of them share.
_RANK_BYTES, _WORKER_BYTES, _HER_ROW_BYTES = 150e6, 20e6, 80
# A Monitor file and its lock.
_FILES_PER_ENV = 2
_OTHER_FILES = 32


def check_capacity(config: TrainConfig) -> None:
    """Raise if the run could not even start here. It builds nothing, so it answers at once."""
    hardware = config.hardware
    ranks, has_workers = hardware.ranks, hardware.workers != "auto" and hardware.vec != "native"
    has_workers &= hardware.vec == "process" or family_of(config.env).preferred_backend != "native"
    workers = min(int(hardware.workers), config.n_envs) if has_workers else 0
    require_memory(ranks * _RANK_BYTES, f"hardware.ranks={ranks}", "Use fewer ranks.")
    require_memory(
        ranks * workers * _WORKER_BYTES, f"hardware.workers={workers}", "Use fewer workers."
    )
    require_memory(
        ranks * config.n_envs * family_of(config.env).bytes_each,
        f"n_envs={config.n_envs:,}",
        "Use fewer environments.",
    )
    if uses_her(config.algo):
        # It makes a dict for each row as it is built.
        rows = getattr(config.algo, "buffer_size", 0)
        require_memory(rows * _HER_ROW_BYTES, "HER's buffer", "Lower algo.buffer_size.")
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    spare = most - _OTHER_FILES - workers
    if most != resource.RLIM_INFINITY and _FILES_PER_ENV * config.n_envs > spare:
        raise InputError(
            f"n_envs={config.n_envs:,} needs {_FILES_PER_ENV} open files for each environment, "
            f"and the hard limit here is {most:,} (ulimit -Hn). Have it raised, or use "
            f"n_envs={max(spare // _FILES_PER_ENV, 1)}, on several hardware.ranks if need be."
        )
