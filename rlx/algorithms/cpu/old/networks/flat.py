"""A network's parameters, moved into one vector so that one operation updates them all."""

from collections.abc import Iterable

import numpy as np
import torch
from stable_baselines3.common.utils import polyak_update

from rlx.algorithms.cpu.old.networks import kernels


class FlatParameters:
    """Turns parameters into views of `values`, and keeps a `gradient` with the same layout.

    The parameters stay ordinary leaves of autograd, and whatever changes them in place
    (`load_state_dict`, a stock optimiser) changes `values` too. Each keeps the order in which its
    axes lie in memory. Those `left_to_torch` stay as they are, since users' code may freeze them,
    skip them or give them other memory.
    """

    def __init__(
        self, parameters: Iterable[torch.Tensor], left_to_torch: Iterable[torch.Tensor] = ()
    ) -> None:
        self.left_to_torch = list(left_to_torch)
        left = set(self.left_to_torch)
        self.parameters = [each for each in parameters if each not in left]
        self._offsets: dict[torch.Tensor, int] = {}
        self._axes: dict[torch.Tensor, list[int]] = {}
        self.size = 0
        for parameter in self.parameters:
            self._offsets[parameter] = self.size
            self._axes[parameter] = sorted(range(parameter.ndim), key=parameter.stride)[::-1]
            self.size += parameter.numel()
        self.values = torch.empty(self.size)
        # NumPy's zeros take no memory until they are written, and a target network's never are.
        self.gradient = torch.from_numpy(np.zeros(self.size, np.float32))
        for parameter in self.parameters:
            parameter.data = self.view(self.values, parameter).copy_(parameter.data)

    def view(self, vector: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        """Return the part of `vector` that belongs to `parameter`, in its shape."""
        start, order = self._offsets[parameter], self._axes[parameter]
        part = vector[start : start + parameter.numel()]
        part = part.view([parameter.shape[axis] for axis in order])
        return part.movedim(tuple(range(len(order))), tuple(order))

    def arrays(self, parameter: torch.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """A parameter's values and its gradient, as views."""
        return self.view(self.values, parameter).numpy(), self.view(
            self.gradient, parameter
        ).numpy()

    def follow(self, source: "FlatParameters", tau: float) -> None:
        """Move the share `tau` of the way to `source`: the update of a target network."""
        assert source.size == self.size
        kernels.library().follow(self.values.data_ptr(), source.values.data_ptr(), self.size, tau)
        if self.left_to_torch:
            polyak_update(source.left_to_torch, self.left_to_torch, tau)
