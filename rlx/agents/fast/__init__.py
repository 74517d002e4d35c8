"""Faster subclasses of SB3's algorithms, with the same mathematics. See docs/performance.md."""

import logging
from functools import cache
from typing import Any

import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv

from rlx.agents.fast.a2c import FastA2C
from rlx.agents.fast.coverage import obstacle, plain_buffer, stacks_frames
from rlx.agents.fast.dqn import FastDQN
from rlx.agents.fast.frame_buffer import FrameBuffer
from rlx.agents.fast.optimizer import keep_compiler_unloaded
from rlx.agents.fast.pinned import PinnedReplayBuffer, PinnedRolloutBuffer
from rlx.agents.fast.ppo import FastPPO
from rlx.agents.fast.sac import FastSAC
from rlx.agents.fast.td3 import FastTD3

logger = logging.getLogger(__name__)

_FAST: dict[type[BaseAlgorithm], type[BaseAlgorithm]] = {
    A2C: FastA2C,
    DQN: FastDQN,
    PPO: FastPPO,
    SAC: FastSAC,
    TD3: FastTD3,
}


def accelerate(
    algorithm: type[BaseAlgorithm], arguments: dict[str, Any], env: VecEnv, device: torch.device
) -> tuple[type[BaseAlgorithm], dict[str, Any]]:
    """Return the class and constructor arguments that train this configuration fastest."""
    if algorithm not in _FAST:
        return algorithm, arguments
    buffer = _buffer_argument(algorithm, arguments, env, device)
    if reason := obstacle(algorithm, arguments, env, device):
        logger.info("Updates run on stock SB3: the fast paths do not cover %s.", reason)
    else:
        algorithm = _FAST[algorithm]
        keep_compiler_unloaded()
    if buffer:
        return _saving_no_buffer_class(algorithm), arguments | buffer
    return algorithm, arguments


def is_accelerated(model: BaseAlgorithm) -> bool:
    return isinstance(model, tuple(_FAST.values()))


def _buffer_argument(
    algorithm: type[BaseAlgorithm], arguments: dict[str, Any], env: VecEnv, device: torch.device
) -> dict[str, type]:
    if algorithm is DQN and stacks_frames(arguments, env):
        return {"replay_buffer_class": FrameBuffer}
    if device.type != "cuda" or not is_image_space(env.observation_space):
        return {}
    if algorithm in (A2C, PPO):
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
