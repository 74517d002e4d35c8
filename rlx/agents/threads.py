"""Thread counts that suit the network, and an allocator that suits training."""

import ctypes
import platform
from collections.abc import Callable
from functools import cache

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from threadpoolctl import threadpool_limits

# Weights times batch size: with less than this each, threads lose more by meeting than they gain.
_WORK_PER_THREAD = 16_000_000

_OMP_PAUSE_SOFT = 1
# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def best_threads(model: BaseAlgorithm, cores: int) -> int:
    """Return how many of `cores` the model can use: small networks lose by sharing work."""
    if any(isinstance(layer, torch.nn.Conv2d) for layer in model.policy.modules()):
        return cores
    weights = sum(parameter.numel() for parameter in model.policy.parameters())
    batch = getattr(model, "batch_size", None) or getattr(model, "n_steps", 1) * model.n_envs
    return max(1, min(cores, weights * batch // _WORK_PER_THREAD))


def use_threads(count: int) -> None:
    """Compute on `count` threads from now on."""
    # NumPy gets only the small products, and idle threads of its own would spin against torch's.
    threadpool_limits(1, user_api="blas")
    torch.set_num_threads(count)
    _keep_freed_memory()


def rest_threads() -> None:
    """Free the cores of torch's idle threads, which would spin on them for milliseconds."""
    if (pause := _openmp_pause()) is not None:
        pause(_OMP_PAUSE_SOFT)


@cache
def _openmp_pause() -> Callable[[int], int] | None:
    # Looking through torch's own library finds the OpenMP runtime that it is linked to.
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None)


def _keep_freed_memory() -> None:
    """Stop glibc from returning each batch's memory to the kernel, only to fault it in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
