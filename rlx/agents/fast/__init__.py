"""Faster drop-in versions of SB3's algorithms, with the same mathematics."""

from typing import Any

import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv


def accelerate(
    algorithm: type[BaseAlgorithm], arguments: dict[str, Any], env: VecEnv, device: torch.device
) -> tuple[type[BaseAlgorithm], dict[str, Any]]:
    """Return the class and constructor arguments that train this configuration fastest."""
    return algorithm, arguments
