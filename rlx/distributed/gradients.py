"""Getting between SB3's backward pass and its optimiser step."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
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
        receive(flat_gradient(model))

    # SB3 clips before it steps, and the mean of clipped gradients is not the clipped mean.
    with replaced(model, max_grad_norm=math.inf), replaced(model.policy.optimizer, step=step):
        yield


def flat_gradient(model: BaseAlgorithm) -> torch.Tensor:
    """The policy's gradient as one vector, then a flag for each parameter: 0 if it has none."""
    parameters = list(model.policy.parameters())
    parts = [torch.zeros_like(each) if each.grad is None else each.grad for each in parameters]
    flags = parts[0].new_tensor([each.grad is not None for each in parameters])
    return torch.cat([*(part.reshape(-1) for part in parts), flags])


def apply_gradient(model: BaseAlgorithm, gradient: torch.Tensor, max_norm: float) -> None:
    """Clip a flat gradient, and take the optimiser's step with it."""
    parameters = list(model.policy.parameters())
    gradient, flags = gradient[: -len(parameters)], gradient[-len(parameters) :].tolist()
    for parameter, part, flag in zip(parameters, _split(gradient, parameters), flags, strict=True):
        # With a gradient of zero, an optimiser would still decay a frozen or unused parameter.
        if not flag:
            parameter.grad = None
        elif parameter.grad is None:
            parameter.grad = torch.empty_like(parameter).copy_(part)
        else:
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


def flat_buffers(model: BaseAlgorithm) -> np.ndarray:
    """The policy's buffers, such as BatchNorm's running statistics, as one vector."""
    parts = [each.detach().cpu().double().numpy().ravel() for each in model.policy.buffers()]
    return np.concatenate([np.zeros(0), *parts])


def set_flat_buffers(model: BaseAlgorithm, values: np.ndarray) -> None:
    """Load what `flat_buffers` gave, or a mean of several such."""
    buffers = list(model.policy.buffers())
    for buffer, part in zip(buffers, _split(torch.from_numpy(values), buffers), strict=True):
        buffer.copy_(part if buffer.is_floating_point() else part.round())


def _split(flat: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = flat.split([each.numel() for each in like]) if like else []
    return [part.view(each.shape) for part, each in zip(parts, like, strict=True)]
