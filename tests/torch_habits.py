"""An environment and a network that need torch, which the other modules keep out of workers."""

import gymnasium as gym
import torch
from habits import Base
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class TorchDraws(Base):
    def reward(self, action):
        return torch.rand(()).item()


class NormedExtractor(BaseFeaturesExtractor):
    """Has running statistics, a frozen layer and an unused one."""

    def __init__(self, observation_space):
        super().__init__(observation_space, 4)
        self.frozen = torch.nn.Linear(observation_space.shape[0], 4).requires_grad_(False)
        self.norm, self.unused = torch.nn.BatchNorm1d(4), torch.nn.Parameter(torch.ones(1))
        self.gain = torch.nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, observations):
        return self.norm(self.frozen(observations) + 5) * self.gain


gym.register("TorchDraws-v0", TorchDraws)
