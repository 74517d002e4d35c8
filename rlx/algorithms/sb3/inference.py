"""The private parts of SB3 that loading, scaling and exporting a policy need."""

from collections.abc import Mapping
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.distributions import (
    DiagGaussianDistribution,
    StateDependentNoiseDistribution,
)
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor, nn

from rlx.algorithms.sb3.namespaces import is_stock_module
from rlx.algorithms.sb3.recurrent_masks import masking


def no_replay_buffer() -> dict[str, Any]:
    """Return the arguments with which an off-policy model allocates next to no replay buffer."""
    return {
        "buffer_size": 1,
        "replay_buffer_class": None,
        "replay_buffer_kwargs": {},  # SB3 writes into this, so each model needs a new one.
        "optimize_memory_usage": False,
        "n_steps": 1,  # SB3 has no n-step buffer for Dict observations.
    }


def has_own_distribution(policy: Any) -> bool:
    """Return whether an actor-critic's actions may be other than SB3's Gaussian on `action_net`."""
    methods = "forward", "evaluate_actions", "_predict", "_get_action_dist_from_latent"
    return not (
        type(policy.action_dist) in (DiagGaussianDistribution, StateDependentNoiseDistribution)
        and type(policy.action_net) is nn.Linear
        and policy.action_net.bias is not None
        and all(is_stock_module(getattr(policy, name).__module__) for name in methods)
    )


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
        vars(model).update(no_replay_buffer(), train_freq=1)
    model._setup_model()
    if "n_steps" in attributes:
        vars(model)["n_steps"] = attributes["n_steps"]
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
    action_masks: Tensor | None,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Return a recurrent policy's likeliest action, and its next LSTM states."""
    with masking(network, lambda: action_masks):
        return network._predict(observation, lstm_states, episode_starts, deterministic=True)
