"""Getting between SB3's backward pass and its optimiser step."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Give one object other attributes inside the block."""
    own = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(own)


@contextlib.contextmanager
def intercepting(model: BaseAlgorithm, receive: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """SB3's `train` hands each gradient, unclipped, to `receive` in place of applying it."""

    def step() -> None:
        parts = [
            torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            for parameter in model.policy.parameters()
        ]
        receive(torch.cat([part.reshape(-1) for part in parts]))

    # SB3 clips before it steps, and the mean of clipped gradients is not the clipped mean.
    with replaced(model, max_grad_norm=math.inf), replaced(model.policy.optimizer, step=step):
        yield


def apply_gradient(model: BaseAlgorithm, gradient: torch.Tensor, max_norm: float) -> None:
    """Clip a flat gradient, and take the optimiser's step with it."""
    parameters = list(model.policy.parameters())
    for parameter, part in zip(parameters, _split(gradient, parameters), strict=True):
        if parameter.grad is None:
            parameter.grad = torch.empty_like(parameter)
        parameter.grad.copy_(part)
    torch.nn.utils.clip_grad_norm_(parameters, max_norm)
    optimizer = model.policy.optimizer
    type(optimizer).step(optimizer)


def flat_weights(model: BaseAlgorithm) -> torch.Tensor:
    """The policy's parameters as one vector on the CPU."""
    return torch.cat([each.detach().reshape(-1) for each in model.policy.parameters()]).cpu()


def set_flat_weights(model: BaseAlgorithm, weights: torch.Tensor) -> None:
    """Load what `flat_weights` gave."""
    parameters = list(model.policy.parameters())
    for parameter, part in zip(parameters, _split(weights, parameters), strict=True):
        parameter.data.copy_(part)


def _split(flat: torch.Tensor, like: list[torch.nn.Parameter]) -> list[torch.Tensor]:
    parts = flat.split([each.numel() for each in like])
    return [part.view(each.shape) for part, each in zip(parts, like, strict=True)]
