"""`normalize.actions`: a Gaussian policy that learns as if its actions ran from -1 to 1.

The model always acts in the environment's own units. So callbacks, evaluation, export and stock SB3
need no wrapper, and model.zip is an ordinary one. Only for the length of an update are the policy's
last layer, its noise and the rollout's actions converted to the range -1 to 1. The optimiser's
steps, the clipping of gradients and the logged losses then do not depend on the units.
"""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from rlx.algorithms.sb3.inference import has_own_distribution

log = logging.getLogger(__name__)


class ActionScale:
    """The map `action = center + half_range * unit_action` of one model."""

    def __init__(self, model: OnPolicyAlgorithm) -> None:
        """Convert a model that SB3 has just initialised, and so for actions from -1 to 1."""
        space = model.action_space
        assert isinstance(space, spaces.Box)
        low, high = space.low.ravel().astype(np.float64), space.high.ravel().astype(np.float64)
        self._model: Any = model
        self._center, self._half_range = (low + high) / 2, (high - low) / 2
        center, half_range = (
            torch.as_tensor(array, dtype=torch.float32, device=model.device)
            for array in (self._center, self._half_range)
        )
        # The offset and the factor that take each of `_parameters` to the environment's units.
        zero, one = torch.zeros_like(center[0]), torch.ones_like(center[0])
        self._maps = (zero, half_range[:, None]), (center, half_range), (half_range.log(), one)
        for parameter, (offset, factor) in zip(self._parameters(), self._maps, strict=True):
            parameter.mul_(factor).add_(offset)
        if model.use_sde:
            # gSDE adds this to each variance, where it would outweigh that of a narrow range.
            distribution: Any = model.policy.action_dist
            distribution.epsilon *= min(1.0, self._half_range.min() ** 2)

    @contextlib.contextmanager
    def in_unit_range(self) -> Iterator[None]:
        """Inside the block, the policy and the rollout buffer have actions from -1 to 1."""
        parameters, buffer = self._parameters(), self._model.rollout_buffer
        originals = [parameter.clone() for parameter in parameters]
        for parameter, (offset, factor) in zip(parameters, self._maps, strict=True):
            parameter.sub_(offset).div_(factor)
        converted = [parameter.clone() for parameter in parameters]
        log_volume = np.log(self._half_range).sum()
        buffer.actions[:] = (buffer.actions - self._center) / self._half_range
        buffer.log_probs += log_volume
        try:
            yield
        finally:
            buffer.actions[:] = buffer.actions * self._half_range + self._center
            buffer.log_probs -= log_volume
            # Only the change is converted back, so that a frozen weight stays exactly as it was.
            for parameter, original, before, (_, factor) in zip(
                self._parameters(), originals, converted, self._maps, strict=True
            ):
                parameter.sub_(before).mul_(factor).add_(original)

    def _parameters(self) -> list[torch.Tensor]:
        policy = self._model.policy
        return [policy.action_net.weight.data, policy.action_net.bias.data, policy.log_std.data]


def scale_actions(model: OnPolicyAlgorithm) -> ActionScale | None:
    """Make a new model learn in the range -1 to 1. Return None if it does so already, or cannot."""
    space, policy = model.action_space, model.policy
    if not isinstance(space, spaces.Box) or policy.squash_output:
        return None
    if (space.low == -1).all() and (space.high == 1).all():
        return None
    noise = policy.dist_kwargs or {}
    if has_own_distribution(policy):
        obstacle = f"{type(policy).__name__} makes its actions in its own way"
    elif noise.get("use_expln") or not noise.get("full_std", True):
        obstacle = "gSDE's noise cannot be rescaled under use_expln=true or full_std=false"
    else:
        return ActionScale(model)
    log.warning("Actions are not scaled, since %s. Declare them from -1 to 1.", obstacle)
    return None
