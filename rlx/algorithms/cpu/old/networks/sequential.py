"""A features extractor with one network on top: DQN's values, or TD3's actor."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from stable_baselines3.common.policies import BaseModel

from rlx.algorithms.cpu.old.networks.dense import Mlp
from rlx.algorithms.cpu.old.networks.extractors import Network
from rlx.algorithms.cpu.old.networks.observations import Observations


class Sequential(Network):
    """A `model` of the policy's that passes its features through `layers`."""

    def __init__(
        self,
        policy: BaseModel,
        model: BaseModel,
        layers: Iterable[torch.nn.Module],
        optimizer: torch.optim.Optimizer | None = None,
    ) -> None:
        super().__init__(policy, model, optimizer)
        self._head = Mlp(self.flat, layers, acts=True)

    def __call__(self, observations: Observations) -> np.ndarray:
        return self._head(self.extractor(observations))

    def trace(self, observations: Observations) -> tuple[np.ndarray, Callable[[np.ndarray], None]]:
        """The outputs, and the function that takes their gradient and stores the weights'."""
        features, extraction = self.extractor.trace(observations)
        trace = self._head.trace(features)

        def backward(gradient: np.ndarray) -> None:
            gradient = self._head.backward(trace, gradient, inputs=self.extractor.has_weights)
            self.extractor.backward(extraction, gradient)

        return trace.outputs, backward
