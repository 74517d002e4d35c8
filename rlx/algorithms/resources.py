"""Fitting a model to the machine: how many threads it gets, and whether its memory suffices."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from threadpoolctl import threadpool_limits

from rlx.algorithms.cpu.networks import kernels
from rlx.errors import InputError
from rlx.system.resources import require_memory

# Work is the number of weights times the batch size. A thread with less work than this costs more
# in waiting than it saves.
_MIN_WORK_PER_THREAD = 16_000_000
# Even a small network gains from a thread for this many rows of a batch.
_ROWS_PER_THREAD = 512
# Training holds the weight, its gradient, its optimiser state, and a snapshot of weight and state.
_COPIES_OF_A_WEIGHT = 5
_USE_SMALLER_NETWORK = "Make algo.policy_kwargs.net_arch, or your own layers, smaller."


def best_threads(model: BaseAlgorithm, cores: int) -> int:
    """Return how many of `cores` the model should use. Little work is done fastest on one."""
    if any(isinstance(layer, torch.nn.Conv2d) for layer in model.policy.modules()):
        return cores
    n_weights = sum(parameter.numel() for parameter in model.policy.parameters())
    batch_size = getattr(model, "batch_size", None) or getattr(model, "n_steps", 1) * model.n_envs
    wanted = max(n_weights * batch_size // _MIN_WORK_PER_THREAD, batch_size // _ROWS_PER_THREAD)
    return max(1, min(cores, wanted))


@contextlib.contextmanager
def use_threads(count: int) -> Iterator[None]:
    """Give torch and rlx's C code `count` threads inside the block."""
    with contextlib.ExitStack() as stack:
        # NumPy computes only small products, and its idle threads would spin and slow torch down.
        stack.enter_context(threadpool_limits(1, user_api="blas"))
        stack.enter_context(torch_threads(count))
        if not kernels.problem():
            previous = kernels.library().set_threads(count)
            stack.callback(kernels.library().set_threads, previous)
        yield


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Give torch `count` threads inside the block."""
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@contextlib.contextmanager
def refusing_huge_networks(*, trains_here: bool) -> Iterator[None]:
    """Raise InputError if a network that is built inside the block would not fit in memory.

    Parameters are counted as torch registers them, which is before it writes to their memory.
    """
    copies = _COPIES_OF_A_WEIGHT if trains_here else 1
    sizes: dict[int, int] = {}

    def count(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter | None) -> None:
        if parameter is not None and not torch.nn.parameter.is_lazy(parameter):
            sizes[id(parameter)] = parameter.nbytes
            require_memory(copies * sum(sizes.values()), "The network", _USE_SMALLER_NETWORK)

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        try:
            yield
        except RuntimeError as error:
            if "allocate" not in str(error) and "overflow" not in str(error):
                raise
            raise InputError(
                f"A layer of the network is larger than the memory here. {_USE_SMALLER_NETWORK}"
            ) from None


def check_buffers(model: BaseAlgorithm, total_timesteps: int, ranks: int) -> None:
    """Raise InputError if a rollout, the filled replay buffer or one batch would not fit."""
    if (rollout_buffer := getattr(model, "rollout_buffer", None)) is not None:
        needed = ranks * _size_in_bytes(rollout_buffer)
        require_memory(needed, "A rollout", "Lower algo.n_steps or n_envs.")
    if isinstance(model, OffPolicyAlgorithm) and model.replay_buffer is not None:
        capacity = model.replay_buffer.buffer_size * model.n_envs
        transition_bytes = _size_in_bytes(model.replay_buffer) / capacity
        needed_when_filled = transition_bytes * min(total_timesteps, capacity)
        require_memory(needed_when_filled, "The replay buffer", "Lower algo.buffer_size.")
        layers = [layer for layer in model.policy.modules() if isinstance(layer, torch.nn.Linear)]
        # A layer's output takes 4 bytes. Only half are kept, since target networks keep none.
        sample_bytes = transition_bytes + 2 * sum(layer.out_features for layer in layers)
        require_memory(model.batch_size * sample_bytes, "One batch", "Lower algo.batch_size.")


def _size_in_bytes(buffer: BaseBuffer) -> int:
    total = 0
    for value in vars(buffer).values():
        parts = value.values() if isinstance(value, dict) else [value]
        total += sum(part.nbytes for part in parts if isinstance(part, np.ndarray))
    return total
