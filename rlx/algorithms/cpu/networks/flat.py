"""A network's parameters, moved into one vector so that one operation updates them all."""

from collections.abc import Iterable

import torch


class FlatParameters:
    """Turns parameters into views of `values`, and keeps a `gradient` with the same layout.

    The parameters stay ordinary leaves of autograd, and whatever changes them in place
    (`load_state_dict`, a stock optimiser) changes `values` too. Each keeps the order in which its
    axes lie in memory.
    """

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self.parameters = list(parameters)
        self._offsets: dict[torch.Tensor, int] = {}
        self._axes: dict[torch.Tensor, list[int]] = {}
        size = 0
        for parameter in self.parameters:
            self._offsets[parameter] = size
            self._axes[parameter] = sorted(range(parameter.ndim), key=parameter.stride)[::-1]
            size += parameter.numel()
        self.values = torch.zeros(size)
        self.gradient = torch.zeros(size)
        for parameter in self.parameters:
            parameter.data = self.view(self.values, parameter).copy_(parameter.data)

    def view(self, vector: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        """Return the part of `vector` that belongs to `parameter`, in its shape.

        A vector that is folded into rows gives that part of each row.
        """
        start = self._offsets[parameter]
        part = vector[..., start : start + parameter.numel()]
        order = self._axes[parameter]
        part = part.unflatten(-1, [parameter.shape[axis] for axis in order])
        places = tuple(range(-len(order), 0))
        return part.movedim(places, tuple(places[axis] for axis in order))

    def follow(self, source: "FlatParameters", tau: float) -> None:
        """Move the share `tau` of the way to `source`: the update of a target network."""
        self.values.lerp_(source.values, tau)
