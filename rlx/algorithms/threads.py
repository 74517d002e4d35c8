"""Thread counts that suit the network."""

import contextlib
from collections.abc import Iterator

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from threadpoolctl import threadpool_limits

from rlx.algorithms.cpu.networks import kernels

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
    with threadpool_limits(1, user_api="blas"), torch_threads(count), _kernel_threads(count):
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
def _kernel_threads(count: int) -> Iterator[None]:
    if kernels.problem():
        yield
        return
    before = kernels.library().set_threads(count)
    try:
        yield
    finally:
        kernels.library().set_threads(before)
