"""The part of an SB3 policy that picks the deterministic action, as a plain list of layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from sb3_contrib.ars.policies import ARSPolicy
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from sb3_contrib.qrdqn.policies import QRDQNPolicy
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

from rlx.agents.categorical import Support
from rlx.agents.rainbow import RainbowNetwork, RainbowPolicy
from rlx.algorithms.sb3.namespaces import is_stock_module
from rlx.errors import InputError

# The methods of SB3's networks and distributions that a deterministic action passes through.
_ACTING_METHODS = (
    *("predict", "_predict", "forward", "forward_actor", "obs_to_tensor", "extract_features"),
    *("get_distribution", "_get_action_dist_from_latent", "get_action_dist_params"),
    *("proba_distribution", "actions_from_params", "get_actions", "mode", "unscale_action"),
    *("outputs", "q_values"),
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
            unsquashed and clipped. A `Support` turns each action's logits into their mean.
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
    if isinstance(policy, RainbowPolicy):
        network: Any = policy.q_net
        _require_sb3_methods(network)
        support: list[Support] = [network.support] if network.support else []
        return network.features_extractor, [network.trunk, *_joined_streams(network), *support]
    if isinstance(policy, DQNPolicy):
        _require_sb3_methods(policy.q_net)
        return policy.q_net.features_extractor, [policy.q_net.q_net]
    if isinstance(policy, QRDQNPolicy):
        _require_sb3_methods(policy.quantile_net)
        return policy.quantile_net.features_extractor, [policy.quantile_net.quantile_net]
    if isinstance(policy, TD3Policy):
        _require_sb3_methods(policy.actor)
        return policy.actor.features_extractor, [policy.actor.mu]
    # SAC, TQC, CrossQ and XQC have the same actor, but no common base class.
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


def _joined_streams(network: RainbowNetwork) -> list[nn.Module]:
    """Return one sequence of plain layers that computes Rainbow's streams and their sum."""
    streams = [network.advantage] if network.value is None else [network.advantage, network.value]
    layers: list[Any] = []
    for side_by_side in zip(*(_flatten(nn.Sequential(*each)) for each in streams), strict=True):
        if not isinstance(side_by_side[0], nn.Linear):
            layers.append(side_by_side[0])
            continue
        weights, biases = (
            [each.get_parameter(name) for each in side_by_side] for name in ("weight", "bias")
        )
        # The first layers of the streams have the same inputs, and later ones each their own.
        weight = torch.block_diag(*weights) if layers else torch.cat(weights)
        layers.append(_linear(weight, torch.cat(biases)))
    if network.value is not None:
        # Each action's output is its advantage, minus the mean advantage, plus the value.
        n_actions = layers[-1].out_features // network.n_atoms - 1
        shares = torch.hstack([torch.eye(n_actions) - 1 / n_actions, torch.ones(n_actions, 1)])
        mix = torch.kron(shares, torch.eye(network.n_atoms))
        layers[-1] = _linear(mix @ layers[-1].weight, mix @ layers[-1].bias)
    return layers


def _linear(weight: torch.Tensor, bias: torch.Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), device="meta")
    layer.weight, layer.bias = nn.Parameter(weight.detach()), nn.Parameter(bias.detach())
    return layer


def _mean_of_quantiles(layer: nn.Module, n_quantiles: int) -> nn.Linear:
    """Return the layer that gives each action's mean quantile, which is all that acting needs."""
    if type(layer) is not nn.Linear:
        raise UnsupportedNetwork(f"a {type(layer).__name__} layer after its quantiles")
    parameters = layer.weight, layer.bias
    return _linear(
        *(x.unflatten(0, (n_quantiles, -1)).double().mean(0).float() for x in parameters)
    )
