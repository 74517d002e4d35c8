"""Making all ranks take the update that one process would take from their batches joined."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from rlx.distributed.gradients import apply_gradient, intercepting, replaced
from rlx.distributed.team import Team

# SB3 ends an update once the KL divergence passes this multiple of target_kl.
_KL_MARGIN = 1.5


def update_together(model: Any, stock_train: Callable[[Any], None], team: Team) -> None:
    max_norm, normalize = model.max_grad_norm, model.normalize_advantage
    target_kl = getattr(model, "target_kl", None)
    get_batches, evaluate_actions = model.rollout_buffer.get, model.policy.evaluate_actions
    batch: Any = None

    def batches(batch_size: int | None = None) -> Iterator[Any]:
        nonlocal batch
        for batch in get_batches(batch_size):
            yield _normalized(batch, team) if normalize else batch

    def evaluate_and_agree_on_kl(*arguments: Any) -> Any:
        values, log_prob, entropy = evaluate_actions(*arguments)
        if target_kl is not None:
            log_ratio = log_prob.detach() - batch.old_log_prob
            own = (log_ratio.exp() - 1 - log_ratio).mean().item()
            too_far = team.total(np.array([own]))[0] / team.size > _KL_MARGIN * target_kl
            # SB3 goes on to compare its own rank's figure; this decides it for all ranks alike.
            model.target_kl = -math.inf if too_far else math.inf
        return values, log_prob, entropy

    def average_and_apply(gradient: torch.Tensor) -> None:
        apply_gradient(model, team.sum_in_place(gradient).div_(team.size), max_norm)

    with (
        replaced(model, normalize_advantage=False, target_kl=target_kl),
        replaced(model.rollout_buffer, get=batches),
        replaced(model.policy, evaluate_actions=evaluate_and_agree_on_kl),
        intercepting(model, average_and_apply),
    ):
        stock_train(model)


def _normalized(batch: Any, team: Team) -> Any:
    # A recurrent policy's batches are padded.
    real = batch.advantages[batch.mask > 0] if hasattr(batch, "mask") else batch.advantages
    own = real.double()
    count, total, squares = team.total(
        np.array([len(own), own.sum().item(), own.square().sum().item()])
    )
    mean = total / count
    std = math.sqrt(max(squares - count * mean**2, 0.0) / (count - 1))
    return batch._replace(advantages=(batch.advantages - mean) / (std + 1e-8))
