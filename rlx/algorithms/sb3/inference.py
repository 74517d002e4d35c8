"""The private parts of SB3 that loading and exporting a policy need."""

from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor

# With these arguments an off-policy model allocates next to no replay buffer.
NO_REPLAY_BUFFER: dict[str, Any] = {
    "buffer_size": 1,
    "replay_buffer_class": None,
    "replay_buffer_kwargs": {},
    "optimize_memory_usage": False,
}


def last_observations(attributes: Mapping[str, object]) -> tuple[object, object]:
    """Return a saved model's last observations as the network saw them, and before normalising."""
    return attributes.get("_last_obs"), attributes.get("_last_original_obs")


def build_for_inference(
    algorithm_class: type[Any], policy_class: type[BasePolicy], attributes: Mapping[str, object]
) -> BaseAlgorithm:
    """Build a model on the CPU from saved attributes, with fresh weights.

    This does what SB3's `load` does, without the schedules, noise and buffers of training.
    """
    model = algorithm_class(policy=policy_class, env=None, device="cpu", _init_setup_model=False)
    vars(model).update(attributes, device=model.device, env=None, verbose=0)
    if isinstance(model, OffPolicyAlgorithm):
        # Versions of SB3 have saved train_freq in several forms, and acting does not need it.
        vars(model).update(NO_REPLAY_BUFFER, train_freq=1)
    model._setup_model()
    return model


def deterministic_action(
    network: BasePolicy, observation: Tensor | dict[str, Tensor], action_masks: Tensor | None
) -> Tensor:
    """Return the likeliest action as a tensor, before any clipping or unsquashing."""
    masks = {} if action_masks is None else {"action_masks": action_masks}
    return network._predict(observation, deterministic=True, **masks)


def deterministic_recurrent_action(
    network: Any,
    observation: Tensor | dict[str, Tensor],
    lstm_states: tuple[Tensor, ...],
    episode_starts: Tensor,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return a recurrent policy's likeliest action, and its next LSTM states."""
    return network._predict(observation, lstm_states, episode_starts, deterministic=True)
