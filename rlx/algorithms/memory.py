"""Refusing a model that cannot fit in memory, before it has filled any."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rlx.errors import InputError
from rlx.system.resources import require_memory

# A weight, its gradient, an optimiser's average of it, and a snapshot of the first and the last.
_COPIES_OF_A_WEIGHT = 5
_SMALLER_NETWORK = "Make algo.policy_kwargs.net_arch, or your own layers, smaller."


@contextlib.contextmanager
def refusing_huge_networks(*, trains_here: bool) -> Iterator[None]:
    """Count parameters as torch registers them, which is before it writes to their memory."""
    copies = _COPIES_OF_A_WEIGHT if trains_here else 1
    sizes: dict[int, int] = {}

    def count(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter | None) -> None:
        if parameter is not None and not torch.nn.parameter.is_lazy(parameter):
            sizes[id(parameter)] = parameter.nbytes
            require_memory(copies * sum(sizes.values()), "The network", _SMALLER_NETWORK)

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        try:
            yield
        except RuntimeError as error:
            if "allocate" not in str(error) and "overflow" not in str(error):
                raise
            raise InputError(
                f"A layer of the network is larger than the memory here. {_SMALLER_NETWORK}"
            ) from None


def check_buffers(model: Any, total_timesteps: int, ranks: int) -> None:
    """Raise if what training will write to a model's buffers, or one batch, is too much."""
    if (rollouts := getattr(model, "rollout_buffer", None)) is not None:
        require_memory(ranks * _bytes_in(rollouts), "A rollout", "Lower algo.n_steps or n_envs.")
    if (buffer := getattr(model, "replay_buffer", None)) is not None:
        rows = buffer.buffer_size * model.n_envs
        filled = _bytes_in(buffer) * min(total_timesteps / rows, 1)
        require_memory(filled, "The replay buffer", "Lower algo.buffer_size.")
        linear = [each for each in model.policy.modules() if isinstance(each, torch.nn.Linear)]
        # About half of the layers belong to target networks, whose outputs are not kept.
        one = _bytes_in(buffer) / rows + 2 * sum(each.out_features for each in linear)
        require_memory(model.batch_size * one, "One batch", "Lower algo.batch_size.")


def _bytes_in(buffer: Any) -> int:
    values = vars(buffer).values()
    arrays = [a for each in values for a in (each.values() if isinstance(each, dict) else [each])]
    return sum(each.nbytes for each in arrays if isinstance(each, np.ndarray))
