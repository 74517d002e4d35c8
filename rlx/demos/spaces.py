"""Taking a demonstrator's actions from the environment's declared space to the policy's."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlx.config.schema import TrainConfig
from rlx.envs.adaptation import Adaptation, choice_counts, leaves, value_at
from rlx.envs.quick_check import quick_check


def adaptation_of(config: TrainConfig) -> Adaptation | None:
    """Return the adaptation between a run's environment and its policy, if there is one."""
    recipe = quick_check(config.env, config.hardware).trial.recipe
    return Adaptation(**recipe) if recipe else None


def declared_spaces(config: TrainConfig) -> tuple[Space[Any], Space[Any]]:
    """Return the observation space and the action space above the wrappers, before adaptation."""
    observations, actions, trial = quick_check(config.env, config.hardware)
    recipe = trial.recipe or {}
    return recipe.get("observation_space", observations), recipe.get("action_space", actions)


def to_policy_actions(actions: Any, adaptation: Adaptation | None) -> np.ndarray:
    """Return the policy's actions that `adaptation.action` turns into a batch of declared ones."""
    if adaptation is None:
        return np.asarray(actions)
    adapter = adaptation.action
    if not adapter.notes:
        return np.asarray(actions, adapter.space.dtype)
    columns = []
    for path, leaf in leaves(adaptation.recipe["action_space"]):
        values = np.asarray(value_at(actions, path), float)
        values = values.reshape(len(values), -1)
        if isinstance(leaf, spaces.Box):
            columns.append(_to_unit_range(values, leaf))
            continue
        choices = values - np.ravel(getattr(leaf, "start", 0))
        if adapter.is_mixed:
            for chosen, count in zip(choices.T, choice_counts(leaf), strict=True):
                columns.append(np.where(chosen[:, None] == np.arange(count), 1.0, -1.0))
        else:
            columns.append(choices)
    table = np.concatenate(columns, axis=1).astype(adapter.space.dtype)
    return table.reshape(len(table), *adapter.space.shape or ())


def _to_unit_range(values: np.ndarray, space: spaces.Box) -> np.ndarray:
    low, high = space.low.ravel().astype(float), space.high.ravel().astype(float)
    if space.low.dtype.kind != "f":  # An integer lies in the middle of its share of the range.
        low, high = low - 0.5, high + 0.5
    return (2 * values - low - high) / np.where(high > low, high - low, 1)
