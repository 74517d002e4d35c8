"""Action masks for sb3-contrib's RecurrentPPO, which has none of its own.

The model and its policy keep their classes. While one of the contexts here is open, a hook on the
policy's last layer replaces the logits of illegal actions. So model.zip is an ordinary one, and the
user's subclasses get masks too.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from torch import Tensor

from rlx.algorithms.sb3.weights import overriding_methods
from rlx.distributed.gradients import replaced
from rlx.envs.adaptation import choice_counts

# The attribute that tells a saved model's readers that it needs masks.
MASKS_ATTRIBUTE = "acts_under_masks"
# A logit this far from the others gives a probability of exactly 0 or 1.
CERTAIN_LOGIT = 1e8

Masks = np.ndarray | Tensor


def enable_masks(model: Any) -> None:
    """Mark a new model as masked, and give its rollout buffer room for the masks."""
    setattr(model, MASKS_ATTRIBUTE, True)
    n_choices = int(choice_counts(model.action_space).sum())
    model.rollout_buffer.action_masks = np.ones((model.n_steps, model.n_envs, n_choices), bool)


def uses_masks(model: BaseAlgorithm) -> bool:
    """Return whether a model is a recurrent one that acts under masks."""
    return getattr(model, MASKS_ATTRIBUTE, False)


def current_masks(model: BaseAlgorithm) -> np.ndarray:
    """Return the legal actions in the training environments, with a row for each.

    A choice must be made even if it has no legal option, so all of its options then count as legal.
    """
    assert model.env is not None
    masks = np.stack(model.env.env_method("action_masks")).reshape(model.n_envs, -1) != 0
    sizes = choice_counts(model.action_space)
    has_option = np.logical_or.reduceat(masks, sizes.cumsum() - sizes, axis=1)
    return masks | ~has_option.repeat(sizes, axis=1)


def masked_logits(logits: Tensor, masks: Masks, space: spaces.Space[Any]) -> Tensor:
    """Return logits that give no illegal action a chance.

    As for maskable PPO, `masks` has a flag for each option of each choice.
    """
    is_legal = torch.as_tensor(masks, device=logits.device).bool()
    if isinstance(space, spaces.MultiBinary):
        # A switch has one logit, and two flags: for off and for on.
        off, on = is_legal.reshape(-1, logits.shape[1], 2).unbind(2)
        return torch.where(off & on, logits, (on.float() - off.float()) * CERTAIN_LOGIT)
    return torch.where(is_legal.reshape(-1, logits.shape[1]), logits, -CERTAIN_LOGIT)


@contextlib.contextmanager
def masking(policy: Any, masks: Callable[[], Masks | None]) -> Iterator[None]:
    """Inside the block, each pass through the policy keeps to what `masks` returns, if anything."""

    def mask(_layer: object, _inputs: object, logits: Tensor) -> Tensor:
        current = masks()
        return logits if current is None else masked_logits(logits, current, policy.action_space)

    with policy.action_net.register_forward_hook(mask):
        yield


def predict_with_masks(
    model: BaseAlgorithm, *arguments: Any, action_masks: Masks | None = None, **keywords: Any
) -> Any:
    """Call the model's `predict`, and take `action_masks` as maskable PPO's does."""
    with masking(model.policy, lambda: action_masks):
        return type(model).predict(model, *arguments, **keywords)


@contextlib.contextmanager
def masking_rollouts(model: Any) -> Iterator[None]:
    """Inside the block, sb3-contrib's rollout acts under the masks, and stores them."""
    policy, buffer, forward = model.policy, model.rollout_buffer, model.policy.forward
    stored_step = None

    def masked_forward(
        obs: Any, lstm_states: Any, episode_starts: Tensor, *arguments: Any, **keywords: Any
    ) -> Any:
        nonlocal stored_step
        # A callback may call this too: with other observations, or after the environments' step.
        is_of_rollout = len(episode_starts) == model.n_envs and not buffer.full
        if is_of_rollout and buffer.pos != stored_step:
            buffer.action_masks[buffer.pos], stored_step = current_masks(model), buffer.pos
        with masking(policy, lambda: buffer.action_masks[buffer.pos] if is_of_rollout else None):
            return forward(obs, lstm_states, episode_starts, *arguments, **keywords)

    def predict(*arguments: Any, **keywords: Any) -> Any:
        return predict_with_masks(model, *arguments, **keywords)

    # sb3-contrib's MaskableEvalCallback passes masks to `predict`.
    with replaced(policy, forward=masked_forward), overriding_methods(model, predict=predict):
        yield


@contextlib.contextmanager
def masking_updates(model: Any) -> Iterator[None]:
    """Inside the block, sb3-contrib's `train` evaluates each action under its stored masks."""
    buffer, get_samples = model.rollout_buffer, model.rollout_buffer._get_samples
    stored = buffer.swap_and_flatten(buffer.action_masks)
    masks: Tensor | None = None

    def get_samples_and_masks(indices: np.ndarray, *arguments: Any, **keywords: Any) -> Any:
        nonlocal masks
        samples = get_samples(indices, *arguments, **keywords)
        masks = buffer.pad(stored[indices])
        return samples

    with replaced(buffer, _get_samples=get_samples_and_masks), masking(model.policy, lambda: masks):
        yield
