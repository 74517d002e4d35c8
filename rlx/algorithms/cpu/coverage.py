"""Which configurations the fast paths compute exactly as SB3 does."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3 import A2C, DQN, PPO
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor, NatureCNN
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.dense import ACTIVATIONS, backward_kernels_work
from rlx.algorithms.cpu.networks.optimizer import covers_optimizer, fused_adam_works

# Policy options that only size or initialise layers, or that `unsupported_reason` looks at.
_KNOWN_OPTIONS = {
    "activation_fn",
    "features_extractor_class",
    "features_extractor_kwargs",
    "log_std_init",
    "n_critics",
    "net_arch",
    "normalize_images",
    "optimizer_class",
    "optimizer_kwargs",
    "ortho_init",
    "share_features_extractor",
}


def unsupported_reason(
    algorithm: type[BaseAlgorithm], arguments: dict[str, Any], env: VecEnv, device: torch.device
) -> str | None:
    """Name what keeps this configuration off the fast paths, if anything does."""
    options = arguments.get("policy_kwargs") or {}
    unknown = {name for name, value in options.items() if name not in _KNOWN_OPTIONS and value}
    optimizer = options.get("optimizer_class", torch.optim.Adam)
    checks = {
        f"the device {device}": device.type == "cpu",
        "gSDE": not arguments.get("use_sde"),
        "a custom buffer": not (
            arguments.get("rollout_buffer_class") or arguments.get("replay_buffer_class")
        ),
        "this action space": isinstance(env.action_space, spaces.Box | spaces.Discrete),
        "this policy or observation space": _covers_network(algorithm, arguments, options, env),
        f"policy_kwargs {', '.join(sorted(unknown))}": not unknown,
        "this activation": options.get("activation_fn", torch.nn.ReLU) in ACTIVATIONS,
        "this optimiser": covers_optimizer(optimizer, options.get("optimizer_kwargs") or {}),
        f"torch {torch.__version__}, whose private kernels have changed": (
            fused_adam_works() and backward_kernels_work()
        ),
    }
    if arguments["policy"] == "CnnPolicy" and (problem := kernels.problem()):
        checks[f"images here, since {problem}"] = False
    return next((name for name, passed in checks.items() if not passed), None)


def _covers_network(
    algorithm: type[BaseAlgorithm], arguments: dict[str, Any], options: dict[str, Any], env: VecEnv
) -> bool:
    space, policy = env.observation_space, arguments["policy"]
    standard = {"MlpPolicy": FlattenExtractor, "CnnPolicy": NatureCNN}.get(policy)
    extractor = options.get("features_extractor_class", standard)
    if standard is None or extractor is not standard or not isinstance(space, spaces.Box):
        return False
    if extractor is FlattenExtractor:
        return bool(space.shape) and not is_image_space(space)
    return (
        algorithm in (A2C, PPO, DQN)
        and is_image_space(space)
        and options.get("normalize_images", True)
        and options.get("share_features_extractor", True)
    )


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
