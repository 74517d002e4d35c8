"""A network's parameters, moved into one vector so that one operation updates them all."""

from collections.abc import Iterable

import torch


class FlatParameters:
    """Turns parameters into views of `values`, and keeps a `gradient` with the same layout.

    The parameters stay ordinary leaves of autograd, and whatever changes them in place
    (`load_state_dict`, a stock optimiser) changes `values` too.
    """

    def __init__(self, parameters: Iterable[torch.Tensor]) -> None:
        self.parameters = list(parameters)
        self._offsets: dict[torch.Tensor, int] = {}
        size = 0
        for parameter in self.parameters:
            self._offsets[parameter] = size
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
        if parameter.ndim != 4:
            return part.unflatten(-1, parameter.shape)
        # Kernels lie channels-last: each is then a row of a matrix that multiplies a patch, and
        # torch's own convolutions take their faster route too.
        outputs, inputs, height, width = parameter.shape
        return part.view(outputs, height, width, inputs).permute(0, 3, 1, 2)

    def follow(self, source: "FlatParameters", tau: float) -> None:
        """Move the share `tau` of the way to `source`: the update of a target network."""
        self.values.lerp_(source.values, tau)
