"""Thread counts that suit the network."""

import torch
from stable_baselines3.common.base_class import BaseAlgorithm


def best_threads(model: BaseAlgorithm, cores: int) -> int:
    """Return how many of `cores` the model can use: small networks lose by sharing work."""
    has_convolutions = any(isinstance(layer, torch.nn.Conv2d) for layer in model.policy.modules())
    return cores if has_convolutions else 1


def use_threads(count: int) -> None:
    """Compute on `count` threads from now on."""
    torch.set_num_threads(count)
