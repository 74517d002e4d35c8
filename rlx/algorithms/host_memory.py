"""Copies in host memory, which outlive a GPU's fault and load where there is no GPU."""

import copy
import io
import pickle
from typing import Any

import torch

HOST = torch.device("cpu")


def copy_to(device: torch.device, value: Any) -> Any:
    """A deep copy whose tensors, in dicts and tuples, are on `device`."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(device, copy=True)
    if isinstance(value, dict):
        copied = copy.copy(value)  # A state_dict has attributes too.
        copied.update({key: copy_to(device, each) for key, each in value.items()})
        return copied
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(copy_to(device, each) for each in value)
    return copy.deepcopy(value)


def dumps(value: Any) -> bytes:
    """Pickle users' state, with a mark on each tensor that is on an accelerator."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, each: Any) -> Any:
            if isinstance(each, torch.Tensor) and each.device != HOST:
                return [copy_to(HOST, each), each.requires_grad]
            return None

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def loads(data: bytes, device: torch.device) -> Any:
    """Read what `dumps` gave, with the marked tensors on `device`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, marked: Any) -> torch.Tensor:
            return marked[0].to(device).requires_grad_(marked[1])

    return Unpickler(io.BytesIO(data)).load()
