"""The losses of SB3's DQN and QR-DQN for each transition, which prioritised replay needs.

Their own `train` takes the mean over a batch at once, so it can neither weight a transition nor
say how large its error was.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rlx.agents.prioritized_replay import PrioritizedBatch


def losses_and_errors(model: Any, batch: PrioritizedBatch) -> tuple[Tensor, Tensor]:
    """Return each transition's loss, and the error of its Q value."""
    rows = torch.arange(len(batch.rewards), device=model.device)
    with torch.no_grad():
        next_quantiles = _quantiles(model, batch.next_observations, "_target")
        next_quantiles = next_quantiles[rows, :, next_quantiles.mean(dim=1).argmax(dim=1)]
        targets = batch.rewards + batch.discounts * next_quantiles
    quantiles = _quantiles(model, batch.observations)[rows, :, batch.actions.long().ravel()]

    differences = targets[:, None, :] - quantiles[:, :, None]  # (sample, quantile, target)
    losses = functional.smooth_l1_loss(differences, torch.zeros_like(differences), reduction="none")
    if hasattr(model, "n_quantiles"):
        levels = (torch.arange(model.n_quantiles, device=model.device) + 0.5) / model.n_quantiles
        losses = losses * (levels[:, None] - (differences < 0).float()).abs()
    return losses.sum(dim=1).mean(dim=1), differences.mean(dim=(1, 2))


def _quantiles(model: Any, observations: Any, suffix: str = "") -> Tensor:
    """Return a network's outputs as (sample, quantile, action). DQN has one quantile."""
    if hasattr(model, "n_quantiles"):
        return getattr(model, f"quantile_net{suffix}")(observations)
    return getattr(model, f"q_net{suffix}")(observations)[:, None]
