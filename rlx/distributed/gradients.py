"""Distributing SB3's own `train`, by stepping in between its backward pass and its optimiser.

This works for any policy. A fast path calls its process group directly instead.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm

from rlx.distributed.group import ProcessGroup

# SB3 ends an update once the KL divergence passes this multiple of target_kl.
KL_MARGIN = 1.5


def train_synchronously(model: Any, group: ProcessGroup) -> None:
    """Make every rank take the update that one process would take from their joined batches."""
    with _pooling(model, group):
        model.train()
    if len(buffers := flat_buffers(model)):
        set_flat_buffers(model, group.all_reduce(buffers) / group.size)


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
    """Inside the block, SB3's `train` passes each unclipped gradient to `receive`, and no more."""

    def step() -> None:
        receive(flat_gradient(model))

    # SB3 clips before it steps, and the mean of clipped gradients is not the clipped mean.
    with replaced(model, max_grad_norm=math.inf), replaced(model.policy.optimizer, step=step):
        yield


def flat_gradient(model: BaseAlgorithm) -> torch.Tensor:
    """Return the gradient as one vector. It ends with a flag per parameter: 0 if it has none."""
    parameters = list(model.policy.parameters())
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    flags = parts[0].new_tensor([p.grad is not None for p in parameters])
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
    """Return the policy's parameters as one vector on the CPU."""
    return torch.cat([p.detach().reshape(-1) for p in model.policy.parameters()]).cpu()


def set_flat_weights(model: BaseAlgorithm, weights: torch.Tensor) -> None:
    """Load what `flat_weights` returned."""
    parameters = list(model.policy.parameters())
    for parameter, part in zip(parameters, _split(weights, parameters), strict=True):
        parameter.data.copy_(part)


def flat_buffers(model: BaseAlgorithm) -> np.ndarray:
    """Return the policy's buffers, such as BatchNorm's running statistics, as one vector."""
    parts = [buffer.detach().cpu().double().numpy().ravel() for buffer in model.policy.buffers()]
    return np.concatenate([np.zeros(0), *parts])


def set_flat_buffers(model: BaseAlgorithm, values: np.ndarray) -> None:
    """Load what `flat_buffers` returned, or a mean of several such."""
    buffers = list(model.policy.buffers())
    for buffer, part in zip(buffers, _split(torch.from_numpy(values), buffers), strict=True):
        buffer.copy_(part if buffer.is_floating_point() else part.round())


@contextlib.contextmanager
def _pooling(model: Any, group: ProcessGroup) -> Iterator[None]:
    """Inside the block, SB3's `train` pools advantages, KL and gradients over the ranks."""
    max_norm, normalize = model.max_grad_norm, model.normalize_advantage
    target_kl = getattr(model, "target_kl", None)
    get_batches, evaluate_actions = model.rollout_buffer.get, model.policy.evaluate_actions
    batch: Any = None

    def batches(batch_size: int | None = None) -> Iterator[Any]:
        nonlocal batch
        for batch in get_batches(batch_size):
            yield _normalize_advantages(batch, group) if normalize else batch

    def evaluate_and_agree_on_kl(*arguments: Any, **masks: Any) -> Any:
        values, log_prob, entropy = evaluate_actions(*arguments, **masks)
        if target_kl is not None:
            log_ratio = _without_padding(log_prob.detach() - batch.old_log_prob, batch)
            own = (log_ratio.exp() - 1 - log_ratio).mean().item()
            too_far = group.all_reduce(np.array([own]))[0] / group.size > KL_MARGIN * target_kl
            # SB3 goes on to compare its own rank's value; this decides it for all ranks alike.
            model.target_kl = -math.inf if too_far else math.inf
        return values, log_prob, entropy

    def average_and_apply(gradient: torch.Tensor) -> None:
        apply_gradient(model, group.average_gradient(gradient), max_norm)

    with (
        replaced(model, normalize_advantage=False, target_kl=target_kl),
        replaced(model.rollout_buffer, get=batches),
        replaced(model.policy, evaluate_actions=evaluate_and_agree_on_kl),
        intercepting(model, average_and_apply),
    ):
        yield


def _normalize_advantages(batch: Any, group: ProcessGroup) -> Any:
    own = _without_padding(batch.advantages, batch).double()
    count, total, squares = group.all_reduce(
        np.array([len(own), own.sum().item(), own.square().sum().item()])
    )
    mean = total / count
    std = math.sqrt(max(squares - count * mean**2, 0.0) / (count - 1))
    return batch._replace(advantages=(batch.advantages - mean) / (std + 1e-8))


def _without_padding(values: torch.Tensor, batch: Any) -> torch.Tensor:
    # A recurrent policy's minibatches are padded.
    return values[batch.mask > 0] if hasattr(batch, "mask") else values


def _split(flat: torch.Tensor, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = flat.split([tensor.numel() for tensor in like]) if like else []
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]
