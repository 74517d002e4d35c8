"""Supervised gradient descent on some of a model's parameters, apart from the model's optimiser."""

import math
from collections.abc import Iterable

import torch

_BETAS, _EPSILON = (0.9, 0.99), 1e-8
_WARM_UP_STEPS = 20
# A step changes a layer's output in proportion to its inputs, so wide networks get a lower rate.
_RATE_TIMES_INPUTS, _MAX_RATE = 0.5, 1e-2


class Descent:
    """Adam for a known number of steps, with a learning rate that falls to 0.

    torch's own Adam takes over a second to import `torch._dynamo`. It also needs `parameter.grad`,
    which belongs to the fast paths.
    """

    def __init__(self, parameters: Iterable[torch.Tensor], steps: int) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._sizes = [parameter.numel() for parameter in self._parameters]
        inputs = max(math.prod(parameter.shape[1:]) for parameter in self._parameters)
        self._rate = min(_RATE_TIMES_INPUTS / inputs, _MAX_RATE)
        self._steps, self._step = steps, 0
        self._mean = self._parameters[0].new_zeros(sum(self._sizes))
        self._square = torch.zeros_like(self._mean)

    def step(self, loss: torch.Tensor) -> None:
        """Take one step down the gradient of a loss."""
        parts = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        gradient = torch.cat([part.reshape(-1) for part in parts])
        fall = (1 + math.cos(math.pi * self._step / self._steps)) / 2
        self._step += 1
        rate = self._rate * fall * min(self._step / _WARM_UP_STEPS, 1)
        self._mean.lerp_(gradient, 1 - _BETAS[0])
        self._square.lerp_(gradient.square(), 1 - _BETAS[1])
        mean_bias, square_bias = (1 - beta**self._step for beta in _BETAS)
        direction = self._mean / (self._square / square_bias).sqrt_().add_(_EPSILON)
        for parameter, part in zip(self._parameters, direction.split(self._sizes), strict=True):
            parameter.data.sub_(part.view(parameter.shape), alpha=rate / mean_bias)
