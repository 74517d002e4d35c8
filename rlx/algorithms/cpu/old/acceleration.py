"""Choosing the classes that train a configuration fastest."""

import logging
from functools import cache
from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import ReplayBuffer, RolloutBuffer
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from rlx.algorithms.buffers.frame_buffer import FrameBuffer
from rlx.algorithms.cpu.old.coverage import plain_buffer, stacks_frames, unsupported_reason
from rlx.algorithms.cpu.old.fallback import FastPathGuard
from rlx.algorithms.cpu.old.off_policy import FastOffPolicy
from rlx.algorithms.cpu.old.on_policy import FastOnPolicy
from rlx.algorithms.host_memory import PinnedReplayBuffer, PinnedRolloutBuffer
from rlx.config.algorithms import AlgoConfig, Algorithm, algorithm_of
from rlx.system.user_code import import_object

log = logging.getLogger("rlx.algorithms.acceleration")


def accelerate(
    entry: Algorithm, arguments: dict[str, Any], env: VecEnv, device: torch.device, ranks: int = 1
) -> tuple[type[BaseAlgorithm], dict[str, Any]]:
    """Return the class and constructor arguments that train this configuration fastest."""
    algorithm = import_object(entry.stock_class, "algo")
    if entry.shares_frames and stacks_frames(arguments, env):
        buffer: dict[str, type] = {"replay_buffer_class": FrameBuffer}
    else:
        buffer = _pinned_buffer(algorithm, arguments, env, device) if entry.fast_class else {}
    if entry.fast_class:
        if reason := unsupported_reason(algorithm, arguments, env, device, ranks):
            log.info("Updates run on stock SB3: the fast paths do not cover %s.", reason)
        else:
            algorithm = import_object(entry.fast_class.replace("cpu.", "cpu.old."), "algo")
    if buffer:
        return _saving_no_buffer_class(algorithm), arguments | buffer
    return algorithm, arguments


def is_accelerated(model: BaseAlgorithm) -> bool:
    """Whether a model updates on the fast paths."""
    return isinstance(model, FastOnPolicy | FastOffPolicy)


def show_stock_classes(model: Any, algo: AlgoConfig) -> FastPathGuard | None:
    """Make a model look to callbacks like SB3's own. A fast one is then trained by the guard."""
    stock = import_object(algorithm_of(algo).stock_class, "algo")
    if getattr(model, "rollout_buffer_class", None) is PinnedRolloutBuffer:
        model.rollout_buffer_class = RolloutBuffer
    if getattr(model, "replay_buffer_class", None) in (FrameBuffer, PinnedReplayBuffer):
        model.replay_buffer_class = ReplayBuffer
    if isinstance(buffer := getattr(model, "replay_buffer", None), FrameBuffer):
        buffer.prepare_for_callbacks()
    if is_accelerated(model):
        return FastPathGuard(model, stock)
    model.__class__ = stock
    return None


def _pinned_buffer(
    algorithm: type[BaseAlgorithm], arguments: dict[str, Any], env: VecEnv, device: torch.device
) -> dict[str, type]:
    if device.type != "cuda" or not is_image_space(env.observation_space):
        return {}
    if issubclass(algorithm, OnPolicyAlgorithm):
        custom = arguments.get("rollout_buffer_class")
        return {} if custom else {"rollout_buffer_class": PinnedRolloutBuffer}
    return {"replay_buffer_class": PinnedReplayBuffer} if plain_buffer(arguments) else {}


@cache
def _saving_no_buffer_class(algorithm: type[BaseAlgorithm]) -> type[BaseAlgorithm]:
    """Keep rlx's buffers out of model.zip: without rlx, SB3 then picks its own."""

    def excluded(model: BaseAlgorithm) -> list[str]:
        stock = algorithm._excluded_save_params(model)
        return [*stock, "replay_buffer_class", "rollout_buffer_class"]

    return type(algorithm.__name__, (algorithm,), {"_excluded_save_params": excluded})
