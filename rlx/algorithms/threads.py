"""Thread counts that suit the network."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator
from functools import cache

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from threadpoolctl import threadpool_limits

# Weights times batch size: with less than this each, threads lose more by meeting than they gain.
_WORK_PER_THREAD = 16_000_000


def best_threads(model: BaseAlgorithm, cores: int) -> int:
    """Return how many of `cores` the model can use: small networks lose by sharing work."""
    if any(isinstance(layer, torch.nn.Conv2d) for layer in model.policy.modules()):
        return cores
    weights = sum(parameter.numel() for parameter in model.policy.parameters())
    batch = getattr(model, "batch_size", None) or getattr(model, "n_steps", 1) * model.n_envs
    return max(1, min(cores, weights * batch // _WORK_PER_THREAD))


@contextlib.contextmanager
def use_threads(count: int) -> Iterator[None]:
    """Compute on `count` threads inside the block."""
    # NumPy gets only the small products, and idle threads of its own would spin against torch's.
    with threadpool_limits(1, user_api="blas"), torch_threads(count):
        yield


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Give torch `count` threads inside the block."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def threads_asleep() -> Iterator[None]:
    """Lend the cores of torch's idle threads to others. Left alone, they spin for milliseconds.

    OpenMP has no switch for that at run time, so they get a task: to wait for a semaphore.
    """
    count, library = torch.get_num_threads(), _gnu_openmp()
    if count == 1 or library is None:
        yield
        return
    semaphore = (ctypes.c_uint64 * 8)()
    library.sem_init(semaphore, 0, 0)
    library.GOMP_parallel_start(library.sem_wait, semaphore, count)
    try:
        yield
    finally:
        for _ in range(count):
            library.sem_post(semaphore)
        library.GOMP_parallel_end()


def torch_libraries() -> ctypes.CDLL:
    """Looking through torch's own library finds the runtimes that it is linked to."""
    return ctypes.CDLL(torch._C.__file__)


@cache
def _gnu_openmp() -> ctypes.CDLL | None:
    library = torch_libraries()
    is_gnu = hasattr(library, "GOMP_parallel_start") and not hasattr(library, "kmp_set_blocktime")
    return library if is_gnu and platform.libc_ver()[0] == "glibc" else None
