"""Choosing and building the agent that trains a configuration fastest."""

import contextlib
import inspect
import logging
import sys
from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictRolloutBuffer, ReplayBuffer, RolloutBuffer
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

from rlx.agents.prioritized_replay import PrioritizedReplayBuffer
from rlx.algorithms.buffers.frame_buffer import FrameBuffer, PrioritizedFrameBuffer
from rlx.algorithms.cpu.a2c import FastA2CAgent
from rlx.algorithms.cpu.agent import FastAgent
from rlx.algorithms.cpu.dqn import FastDQNAgent, FastQRDQNAgent
from rlx.algorithms.cpu.networks import extractors, kernels
from rlx.algorithms.cpu.networks.dense import ACTIVATIONS
from rlx.algorithms.cpu.networks.parameters import building_without_dynamo, supports_optimizer
from rlx.algorithms.cpu.ppo import FastPPOAgent
from rlx.algorithms.cpu.rainbow import FastRainbowAgent
from rlx.algorithms.cpu.recurrent_ppo import FastRecurrentPPOAgent
from rlx.algorithms.cpu.sac import FastSACAgent, FastTQCAgent
from rlx.algorithms.cpu.td3 import FastTD3Agent
from rlx.algorithms.cpu.xqc import FastXQCAgent
from rlx.algorithms.host_memory import PinnedReplayBuffer, PinnedRolloutBuffer
from rlx.algorithms.sb3.agents import SB3Agent, adapter_for
from rlx.algorithms.sb3.namespaces import is_foreign_function, is_stock_module
from rlx.config.algorithms import Algorithm
from rlx.distributed.group import SINGLE_PROCESS, ProcessGroup
from rlx.system.user_code import import_object

# The fast agent for each stock class that has one.
FAST_AGENTS: dict[str, type[FastAgent]] = {
    "A2C": FastA2CAgent,
    "PPO": FastPPOAgent,
    "MaskablePPO": FastPPOAgent,
    "RecurrentPPO": FastRecurrentPPOAgent,
    "DQN": FastDQNAgent,
    "QRDQN": FastQRDQNAgent,
    "Rainbow": FastRainbowAgent,
    "SAC": FastSACAgent,
    "XQC": FastXQCAgent,
    "TQC": FastTQCAgent,
    "TD3": FastTD3Agent,
    "DDPG": FastTD3Agent,
}
_DEFAULT_EXTRACTORS = {
    "MlpPolicy": FlattenExtractor,
    "CnnPolicy": NatureCNN,
    "MultiInputPolicy": CombinedExtractor,
    "MlpLstmPolicy": FlattenExtractor,
    "CnnLstmPolicy": NatureCNN,
    "MultiInputLstmPolicy": CombinedExtractor,
}
# The policy arguments that the fast paths follow, or that `_unsupported_feature` checks.
_KNOWN_POLICY_KWARGS = {
    *("activation_fn", "net_arch", "n_critics", "n_quantiles", "ortho_init"),
    *("features_extractor_class", "features_extractor_kwargs", "share_features_extractor"),
    *("normalize_images", "optimizer_class", "optimizer_kwargs"),
    *("clip_mean", "full_std", "log_std_init", "use_expln", "use_sde"),
    *("lstm_hidden_size", "n_lstm_layers", "shared_lstm", "enable_critic_lstm"),
    *("n_atoms", "v_max", "noise_std"),
}
_STOCK_BUFFERS = {"replay_buffer_class": ReplayBuffer, "rollout_buffer_class": RolloutBuffer}

log = logging.getLogger(__name__)


def build_fast_agent(
    entry: Algorithm,
    arguments: dict[str, Any],
    env: VecEnv,
    *,
    seed: int | None,
    device: torch.device,
    group: ProcessGroup = SINGLE_PROCESS,
    ranks: int = 1,
    has_callbacks: bool = False,
) -> SB3Agent:
    """Build SB3's model from its constructor's `arguments`, and return the fastest agent for it."""
    algorithm = import_object(entry.stock_class, "algo")
    agent_class = choose_fast_agent(algorithm, arguments, env, device, ranks)
    buffers = choose_buffers(entry, arguments, env, device)
    with building_without_dynamo() if agent_class else contextlib.nullcontext():
        model = algorithm(env=env, seed=seed, device=device, **arguments | buffers)
    for name in buffers:
        # model.zip records the buffer's class, and has to load without rlx.
        setattr(model, name, arguments.get(name) or _STOCK_BUFFERS[name])
    if has_callbacks and isinstance(getattr(model, "replay_buffer", None), FrameBuffer):
        model.replay_buffer.prepare_for_callbacks()
    return (agent_class or adapter_for(model))(model, group)


def choose_fast_agent(
    algorithm: type[BaseAlgorithm],
    arguments: dict[str, Any],
    env: VecEnv,
    device: torch.device,
    ranks: int = 1,
) -> type[FastAgent] | None:
    """Return the class of the fast agent, or None if SB3's own methods have to train the model."""
    if algorithm.__name__ not in FAST_AGENTS:
        return None
    if feature := _unsupported_feature(algorithm, arguments, env, device, ranks):
        log.info("Updates run on stock SB3: the fast paths do not cover %s.", feature)
        return None
    return FAST_AGENTS[algorithm.__name__]


def choose_buffers(
    entry: Algorithm, arguments: dict[str, Any], env: VecEnv, device: torch.device
) -> dict[str, type]:
    """Return the argument that gives a model one of rlx's buffers for images, if one suits it."""
    algorithm = import_object(entry.stock_class, "algo")
    if algorithm.__name__ not in FAST_AGENTS or not is_image_space(env.observation_space):
        return {}
    if issubclass(algorithm, OnPolicyAlgorithm):
        has_own_buffer = entry.recurrent or arguments.get("rollout_buffer_class")
        is_suited = device.type == "cuda" and not has_own_buffer
        return {"rollout_buffer_class": PinnedRolloutBuffer} if is_suited else {}
    shares_frames = entry.shares_frames and _stacks_frames(env)
    if shares_frames and arguments.get("replay_buffer_class") is PrioritizedReplayBuffer:
        return {"replay_buffer_class": PrioritizedFrameBuffer}
    if (
        arguments.get("replay_buffer_class")
        or arguments.get("optimize_memory_usage")
        or arguments.get("n_steps", 1) > 1
    ):
        return {}
    if shares_frames:
        return {"replay_buffer_class": FrameBuffer}
    return {"replay_buffer_class": PinnedReplayBuffer} if device.type == "cuda" else {}


def _unsupported_feature(
    algorithm: type[BaseAlgorithm],
    arguments: dict[str, Any],
    env: VecEnv,
    device: torch.device,
    ranks: int,
) -> str | None:
    """Name the first thing in a configuration that the fast paths do not compute as SB3 does."""
    policy = arguments["policy"]
    if policy not in _DEFAULT_EXTRACTORS or policy not in algorithm.policy_aliases:
        return "this policy class"
    if method := _patched_method(algorithm, policy):
        return f"{method}, which has been replaced"
    if device.type != "cpu":
        return f"the device {device}"
    if problem := kernels.problem():
        return f"this installation: {problem}"
    if arguments.get("rollout_buffer_class"):
        return "a custom rollout buffer"
    if not isinstance(env.action_space, spaces.Box) and len(env.action_space.shape or ()) > 1:
        return "this action space"

    options = {"features_extractor_class": _DEFAULT_EXTRACTORS[policy]}
    options |= arguments.get("policy_kwargs") or {}
    if unknown := [name for name in sorted(options.keys() - _KNOWN_POLICY_KWARGS) if options[name]]:
        return f"policy_kwargs {', '.join(unknown)}"
    if not options.get("full_std", True):
        return "policy_kwargs full_std"
    extractor = extractors.choose_extractor(env.observation_space, options)
    # By default the actor and the critic share an extractor in A2C and PPO, and do not in SAC.
    shares_by_default = issubclass(algorithm, OnPolicyAlgorithm)
    shares = options.get("share_features_extractor", shares_by_default)
    if extractor is not extractors.FlattenExtractor and shares != shares_by_default:
        return "policy_kwargs share_features_extractor"
    if extractor is extractors.TorchExtractor and ranks > 1:
        return "this features extractor on several ranks"
    if options.get("activation_fn", torch.nn.ReLU) not in ACTIVATIONS:
        return "this activation"
    if not supports_optimizer(options.get("optimizer_class", torch.optim.Adam)):
        return "this optimiser"
    return FAST_AGENTS[algorithm.__name__].unsupported_option(extractor, options)


def _patched_method(algorithm: type[BaseAlgorithm], policy: str) -> str | None:
    """Name a method of SB3's classes that one of the user's modules has replaced, if any."""
    buffer = DictRolloutBuffer if issubclass(algorithm, OnPolicyAlgorithm) else ReplayBuffer
    classes = [algorithm, algorithm.policy_aliases[policy], MlpExtractor, NatureCNN]
    classes += [FlattenExtractor, buffer, *Distribution.__subclasses__()]
    if algorithm.__module__.startswith("rlx.agents."):
        classes += filter(inspect.isclass, vars(sys.modules[algorithm.__module__]).values())
    if "Lstm" in policy:
        from sb3_contrib.common.recurrent import buffers

        classes += [buffers.RecurrentRolloutBuffer, buffers.RecurrentDictRolloutBuffer]
    for base in dict.fromkeys(base for cls in classes for base in cls.__mro__):
        if is_stock_module(base.__module__):
            for name, value in vars(base).items():
                if is_foreign_function(value):
                    return f"{base.__name__}.{name}"
    return None


def _stacks_frames(env: VecEnv) -> bool:
    """Return whether each observation is the previous one with a new frame appended."""
    try:
        return env.get_attr("stacks_frames")[0] is True
    except AttributeError:
        return False
