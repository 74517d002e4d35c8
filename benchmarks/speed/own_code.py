"""A callback and a features extractor, written as a user would write them."""

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn


class Watcher(BaseCallback):
    """Sums the rewards."""

    total = 0.0

    def _on_step(self):
        self.total += self.locals["rewards"][0]
        return True


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 32)
        self.layers = nn.Sequential(nn.Linear(space.shape[0], 32), nn.GELU())

    def forward(self, observations):
        return self.layers(observations)
