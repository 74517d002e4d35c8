"""Moving data between host memory and a GPU.

Snapshots are kept in host memory, so that they survive a GPU's fault and load without a GPU.
"""

import copy
import io
import pickle
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import BaseBuffer, ReplayBuffer, RolloutBuffer

HOST = torch.device("cpu")


def copy_to(device: torch.device, value: Any) -> Any:
    """Return a deep copy whose tensors, in nested dicts and tuples, are on `device`."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, dict):
        copied = copy.copy(value)  # This keeps the attributes of a state_dict.
        copied.update({key: copy_to(device, item) for key, item in value.items()})
        return copied
    if isinstance(value, tuple):
        make_tuple = getattr(value, "_make", tuple)  # A named tuple stays one.
        return make_tuple(copy_to(device, item) for item in value)
    return copy.deepcopy(value)


def dumps(value: object) -> bytes:
    """Pickle a user's state. Tensors on a GPU are copied to the host, and marked for `loads`."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: object) -> list[object] | None:
            if isinstance(part, torch.Tensor) and part.device != HOST:
                return [copy_to(HOST, part), part.requires_grad]
            return None

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def loads(data: bytes, device: torch.device) -> Any:
    """Unpickle what `dumps` returned. The tensors that were on a GPU go to `device`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, marked: Any) -> torch.Tensor:
            tensor, requires_grad = marked
            return tensor.to(device).requires_grad_(requires_grad)

    return Unpickler(io.BytesIO(data)).load()


class _PinnedTransfer(BaseBuffer):
    """Sends a buffer's minibatches to the GPU through pinned memory. Untested on a real GPU."""

    def to_torch(self, array: np.ndarray, copy: bool = True) -> torch.Tensor:
        """Start the transfer without waiting for it. Images travel as uint8."""
        if self.device.type != "cuda":
            return super().to_torch(array, copy)
        return torch.as_tensor(array).pin_memory().to(self.device, non_blocking=True)


class PinnedRolloutBuffer(_PinnedTransfer, RolloutBuffer):
    """SB3's rollout buffer, with pinned transfers."""


class PinnedReplayBuffer(_PinnedTransfer, ReplayBuffer):
    """SB3's replay buffer, with pinned transfers."""

    append_only = True  # It never rewrites an old row, so checkpoints save only the new ones.
