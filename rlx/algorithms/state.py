"""Copying all that a model carries from one iteration to the next, bar its replay buffer."""

import copy
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from rlx.algorithms.host_memory import HOST, copy_to
from rlx.algorithms.sb3.weights import (  # noqa: F401  # MOVED
    adopt_policy_weights,
    are_finite,
    copy_algorithm_state,
    copy_weights,
    read_weights,
    restart_entropy_tuning,
    restore_weights,
    save_policy,
    with_current_hyperparameters,
)

_COUNTERS = (
    "num_timesteps",
    "_n_updates",
    "_n_calls",
    "_episode_num",
    "_current_progress_remaining",
    "exploration_rate",
)
_EPISODES = (
    "_last_obs",
    "_last_original_obs",
    "_last_episode_starts",
    "_last_lstm_states",
    "action_noise",
    "ep_info_buffer",
    "ep_success_buffer",
)
_STATISTICS = ("obs_rms", "ret_rms")
_NORMALIZER_EPISODES = ("returns", "old_obs", "old_reward")


def copy_progress(model: BaseAlgorithm) -> dict[str, Any]:
    """Counters and normalisation statistics, which all ranks share."""
    return _copy(model, _COUNTERS, _STATISTICS)


def copy_episodes(model: BaseAlgorithm) -> dict[str, Any]:
    """What the model remembers of the episodes under way, which belongs to one rank."""
    return _copy(model, _EPISODES, _NORMALIZER_EPISODES)


def restore_attributes(model: BaseAlgorithm, copied: dict[str, Any]) -> None:
    """Put back what `copy_progress` or `copy_episodes` took."""
    for owner, values in zip(_owners(model), copy.deepcopy(copied).values(), strict=True):
        for name, value in values.items():
            setattr(owner, name, value)


def move_recurrent_state(model: Any) -> None:
    """Move an LSTM's state, which `restore_attributes` left in host memory, to the device."""
    if hasattr(model, "_last_lstm_states"):
        model._last_lstm_states = copy_to(model.device, model._last_lstm_states)


def _owners(model: BaseAlgorithm) -> tuple[Any, Any]:
    return model, model.get_vec_normalize_env()


def _copy(model: BaseAlgorithm, *names: tuple[str, ...]) -> dict[str, Any]:
    own, normalizer = (
        {name: vars(owner)[name] for name in wanted if owner is not None and name in vars(owner)}
        for owner, wanted in zip(_owners(model), names, strict=True)
    )
    return copy_to(HOST, {"model": own, "normalizer": normalizer})
