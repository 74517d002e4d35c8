"""Networks that SB3 lacks."""

from typing import Any

import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn


def _small_cnn() -> type[BaseFeaturesExtractor]:
    # Defined in a function so that model.zip holds the class itself, and loads without rlx.
    class SmallCNN(BaseFeaturesExtractor):
        """The two convolutions of the A3C paper (arXiv 1602.01783), with ELU."""

        def __init__(self, observation_space: spaces.Box, features_dim: int = 256) -> None:
            super().__init__(observation_space, features_dim)
            convolutions = nn.Sequential(
                nn.Conv2d(observation_space.shape[0], 16, kernel_size=8, stride=4),
                nn.ELU(),
                nn.Conv2d(16, 32, kernel_size=4, stride=2),
                nn.ELU(),
                nn.Flatten(),
            )
            with torch.no_grad():
                width = convolutions(torch.zeros(1, *observation_space.shape)).shape[1]
            self.layers = nn.Sequential(*convolutions, nn.Linear(width, features_dim), nn.ELU())

        def forward(self, observations: torch.Tensor) -> Any:
            return self.layers(observations)

    return SmallCNN


SmallCNN = _small_cnn()


class DataEfficientCNN(BaseFeaturesExtractor):
    """The two convolutions of data-efficient Rainbow (van Hasselt et al., 2019, arXiv 1906.05243).

    Each has a 5x5 kernel and a stride of 5. So the network reads whole tiles of 25x25 pixels, and
    ignores what is left over at the right and the bottom.
    """

    SIDE = 5

    def __init__(self, observation_space: spaces.Box) -> None:
        channels, height, width = observation_space.shape
        n_tiles = (height // self.SIDE**2) * (width // self.SIDE**2)
        super().__init__(observation_space, features_dim=64 * n_tiles)
        self.first = nn.Conv2d(channels, 32, self.SIDE, stride=self.SIDE)
        self.second = nn.Conv2d(32, 64, self.SIDE, stride=self.SIDE)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.second(self.first(observations).relu()).relu().flatten(1)
