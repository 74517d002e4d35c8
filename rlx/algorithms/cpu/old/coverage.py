"""Which configurations the fast paths compute exactly as SB3 does."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictRolloutBuffer, ReplayBuffer
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import (
    CombinedExtractor,
    FlattenExtractor,
    MlpExtractor,
    NatureCNN,
)
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.cpu.old.networks import kernels
from rlx.algorithms.cpu.old.networks.dense import ACTIVATIONS
from rlx.algorithms.cpu.old.networks.extractors import Autograd, Flatten, extractor_kind
from rlx.algorithms.cpu.old.networks.optimizer import covers_optimizer
from rlx.algorithms.sb3.namespaces import is_foreign_function, is_sb3s

_EXTRACTORS = {
    "MlpPolicy": FlattenExtractor,
    "CnnPolicy": NatureCNN,
    "MultiInputPolicy": CombinedExtractor,
}
# Policy options that the fast paths follow, or that `unsupported_reason` looks at.
_KNOWN_OPTIONS = {
    *("activation_fn", "net_arch", "n_critics", "n_quantiles", "ortho_init"),
    *("features_extractor_class", "features_extractor_kwargs", "share_features_extractor"),
    *("normalize_images", "optimizer_class", "optimizer_kwargs"),
    *("clip_mean", "full_std", "log_std_init", "use_expln", "use_sde"),
}


def unsupported_reason(
    algorithm: type[BaseAlgorithm],
    arguments: dict[str, Any],
    env: VecEnv,
    device: torch.device,
    ranks: int = 1,
) -> str | None:
    """Name what keeps this configuration off the fast paths, if anything does."""
    if arguments["policy"] not in _EXTRACTORS:
        return "this policy class"
    options = {"features_extractor_class": _EXTRACTORS[arguments["policy"]]}
    options |= arguments.get("policy_kwargs") or {}
    unknown = {name for name, value in options.items() if name not in _KNOWN_OPTIONS and value}
    extractor = extractor_kind(env.observation_space, options)
    # An actor and a critic have one extractor in A2C and PPO, and one each in SAC.
    shares = issubclass(algorithm, OnPolicyAlgorithm)
    actions, problem = env.action_space, kernels.problem()
    replaced = _replaced_method(algorithm, arguments["policy"])
    checks = {
        f"{replaced}, which has been replaced": not replaced,
        f"the device {device}": device.type == "cpu",
        f"this installation: {problem}": not problem,
        "a custom rollout buffer": not arguments.get("rollout_buffer_class"),
        "this action space": isinstance(actions, spaces.Box) or len(actions.shape or ()) < 2,
        f"policy_kwargs {', '.join(sorted(unknown))}": not unknown,
        "policy_kwargs full_std": options.get("full_std", True),
        "policy_kwargs share_features_extractor": (
            extractor is Flatten or options.get("share_features_extractor", shares) == shares
        ),
        "this features extractor on several ranks": extractor is not Autograd or ranks == 1,
        "this activation": options.get("activation_fn", torch.nn.ReLU) in ACTIVATIONS,
        "this optimiser": covers_optimizer(options.get("optimizer_class", torch.optim.Adam)),
    }
    return next((name for name, passed in checks.items() if not passed), None)


def _replaced_method(algorithm: type[BaseAlgorithm], policy: str) -> str | None:
    """A method that a user's module has put into one of SB3's classes, as it was imported."""
    is_on_policy = issubclass(algorithm, OnPolicyAlgorithm)
    parts = [algorithm, algorithm.policy_aliases[policy], MlpExtractor, NatureCNN, FlattenExtractor]
    parts += [DictRolloutBuffer if is_on_policy else ReplayBuffer, *Distribution.__subclasses__()]
    for cls in dict.fromkeys(base for part in parts for base in part.__mro__):
        for name, value in vars(cls).items() if is_sb3s(cls.__module__) else ():
            if is_foreign_function(value):
                return f"{cls.__name__}.{name}"
    return None


def stacks_frames(arguments: dict[str, Any], env: VecEnv) -> bool:
    """Tell whether `FrameBuffer` can stand in for the replay buffer that SB3 would choose."""
    if not plain_buffer(arguments) or not is_image_space(env.observation_space):
        return False
    try:
        return env.get_attr("stacks_frames")[0] is True
    except AttributeError:
        return False


def plain_buffer(arguments: dict[str, Any]) -> bool:
    """Tell whether an off-policy algorithm would get SB3's basic replay buffer."""
    return not (
        arguments.get("replay_buffer_class")
        or arguments.get("optimize_memory_usage")
        or arguments.get("n_steps", 1) > 1
    )
