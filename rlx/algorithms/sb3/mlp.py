"""The part of an SB3 policy that picks the deterministic action, as a plain list of layers."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sb3_contrib.ars.policies import ARSPolicy
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

from rlx.algorithms.sb3.namespaces import is_stock_module
from rlx.errors import InputError

# The methods of SB3's networks and distributions that a deterministic action passes through.
_ACTING_METHODS = (
    *("predict", "_predict", "forward", "forward_actor", "obs_to_tensor", "extract_features"),
    *("get_distribution", "_get_action_dist_from_latent", "get_action_dist_params"),
    *("proba_distribution", "actions_from_params", "get_actions", "mode", "unscale_action"),
)
_IDLE_LAYERS = nn.Identity, nn.Dropout, nn.Flatten  # they change nothing in a row of features


class UnsupportedNetwork(InputError):
    """A policy is more than the layers that a C file can hold."""

    def __init__(self, obstacle: str) -> None:
        super().__init__(
            f"A C file holds only an MLP of standard layers, and this policy has {obstacle}. "
            "Export it as ONNX instead: out=policy.onnx."
        )


@dataclass(frozen=True)
class Mlp:
    """A multilayer perceptron.

    Attributes:
        keys: The parts of a Dict observation, in the order of the first layer's inputs. Any other
            observation has the one key "".
        layers: They end in a score for each choice, or in a continuous action that is yet to be
            unsquashed and clipped.
    """

    keys: list[str]
    layers: list[nn.Module]


def read_mlp(policy: BasePolicy) -> Mlp:
    """Return the MLP of a policy. Raises UnsupportedNetwork if the policy is anything else."""
    if isinstance(policy, RecurrentActorCriticPolicy):
        raise UnsupportedNetwork("an LSTM")
    _require_sb3_methods(policy)
    extractor, modules = _actor(policy)
    layers = [layer for module in modules for layer in _flatten(module)]
    if isinstance(policy, QRDQNPolicy):
        layers[-1] = _mean_of_quantiles(layers[-1], policy.n_quantiles)
    return Mlp(_feature_keys(extractor), layers)


def _actor(policy: Any) -> tuple[nn.Module, list[nn.Module]]:
    """Return the features extractor of the network that acts, and the modules that follow it."""
    if isinstance(policy, ActorCriticPolicy | MaskableActorCriticPolicy):
        _require_sb3_methods(policy.mlp_extractor, policy.action_dist)
        squash = [nn.Tanh()] if policy.squash_output else []
        modules = [policy.mlp_extractor.policy_net, policy.action_net, *squash]
        return policy.pi_features_extractor, modules
    if isinstance(policy, ARSPolicy):
        return policy.features_extractor, [policy.action_net]
    if isinstance(policy, DQNPolicy):
        _require_sb3_methods(policy.q_net)
        return policy.q_net.features_extractor, [policy.q_net.q_net]
    if isinstance(policy, QRDQNPolicy):
        _require_sb3_methods(policy.quantile_net)
        return policy.quantile_net.features_extractor, [policy.quantile_net.quantile_net]
    if isinstance(policy, TD3Policy):
        _require_sb3_methods(policy.actor)
        return policy.actor.features_extractor, [policy.actor.mu]
    # SAC, TQC and CrossQ have the same actor, but no common base class.
    actor: Any = getattr(policy, "actor", None)
    if hasattr(actor, "latent_pi"):
        _require_sb3_methods(actor, actor.action_dist)
        return actor.features_extractor, [actor.latent_pi, actor.mu, nn.Tanh()]
    raise UnsupportedNetwork(f"a class of its own, {type(policy).__name__}")


def _require_sb3_methods(*parts: object) -> None:
    for part in parts:
        for name in _ACTING_METHODS:
            method = getattr(part, name, None)
            module = getattr(method, "__module__", "")
            # torch's own `forward` is a placeholder, in a network that SB3 never calls that way.
            if method and not (is_stock_module(module) or module == nn.Module.__module__):
                raise UnsupportedNetwork(f"code of its own in {type(part).__name__}.{name}")


def _feature_keys(extractor: nn.Module) -> list[str]:
    if any(isinstance(module, NatureCNN | nn.Conv2d) for module in extractor.modules()):
        raise UnsupportedNetwork("convolutions")
    if type(extractor) is FlattenExtractor:
        return [""]
    if type(extractor) is CombinedExtractor:
        return list(extractor.extractors)
    raise UnsupportedNetwork(f"a features extractor of its own, {type(extractor).__name__}")


def _flatten(module: nn.Module) -> Iterator[nn.Module]:
    if module._forward_hooks or module._forward_pre_hooks:
        raise UnsupportedNetwork(f"a hook on a {type(module).__name__} layer")
    if type(module) is nn.Sequential:
        for child in module:
            yield from _flatten(child)
    elif type(module) not in _IDLE_LAYERS:
        yield module


def _mean_of_quantiles(layer: nn.Module, n_quantiles: int) -> nn.Linear:
    """Return the layer that gives each action's mean quantile, which is all that acting needs."""
    if type(layer) is not nn.Linear:
        raise UnsupportedNetwork(f"a {type(layer).__name__} layer after its quantiles")
    mean = copy.deepcopy(layer)
    for parameter in mean.parameters():
        parameter.data = parameter.data.unflatten(0, (n_quantiles, -1)).double().mean(0).float()
    mean.out_features = len(mean.weight)
    return mean
