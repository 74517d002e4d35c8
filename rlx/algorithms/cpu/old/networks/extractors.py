"""Features extractors on NumPy arrays: SB3's standard ones by hand, and any other by autograd."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor, NatureCNN

from rlx.algorithms.cpu.old.networks.convolutions import Convolutions, arrange_weights
from rlx.algorithms.cpu.old.networks.flat import FlatParameters
from rlx.algorithms.cpu.old.networks.observations import Observations, map_arrays, row_encoder
from rlx.algorithms.cpu.old.networks.optimizer import FlatOptimizer


class Stream(Protocol):
    """Extracts features from one batch after another, while the weights stay as they are."""

    def __call__(self, observations: Observations) -> np.ndarray:
        """Return the features of the next batch."""

    def trace(self) -> tuple[np.ndarray, Any] | None:
        """Return `Extractor.trace` of all the batches so far, if that saves work."""


class Extractor(Protocol):
    """A features extractor with a backward pass of its own."""

    has_weights: bool
    has_modes: bool  # It may compute otherwise in training, as dropout does.

    def __call__(self, observations: Observations) -> np.ndarray:
        """Return the features of a batch."""

    def trace(self, observations: Observations) -> tuple[np.ndarray, Any]:
        """Return the features, and what `backward` needs."""

    def backward(self, trace: Any, gradient: np.ndarray) -> None:
        """Store the gradients of the weights, given that of the features."""

    def stream(self) -> Stream:
        """Start a stream, which is valid until the weights change."""


def extractor_kind(space: Space[Any], options: Mapping[str, Any]) -> type:
    """The class that computes the features of a policy with these `policy_kwargs`."""
    module, arguments = (
        options["features_extractor_class"],
        options.get("features_extractor_kwargs"),
    )
    parts = list(space.values()) if isinstance(space, spaces.Dict) else [space]
    is_normalized = bool((arguments or {}).get("normalized_image"))
    has_images = any(is_image_space(part, normalized_image=is_normalized) for part in parts)
    if module in (FlattenExtractor, CombinedExtractor) and not has_images:
        return Flatten
    if module is NatureCNN and is_image_space(space) and options.get("normalize_images", True):
        return Convolutions
    return Autograd


class Network:
    """The extractor and the flat parameters of one of a policy's models, such as its critic."""

    extractor: Extractor
    optimizer: FlatOptimizer  # A target network has none.

    def __init__(
        self, policy: BaseModel, model: BaseModel, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        kind = extractor_kind(policy.observation_space, vars(policy))
        module: Any = model.features_extractor
        if kind is Convolutions:
            arrange_weights(module)
        left_to_torch = list(module.parameters()) if kind is Autograd else []
        if optimizer:
            self.optimizer = FlatOptimizer(optimizer, left_to_torch)
            self.flat = self.optimizer.flat
        else:
            self.flat = FlatParameters(model.parameters(), left_to_torch)
        if kind is Convolutions:
            self.extractor = Convolutions(module, self.flat)
        else:
            self.extractor = kind(model)


class Flatten:
    """The extractor that only flattens observations, with discrete ones as one-hot vectors."""

    has_weights = has_modes = False

    def __init__(self, model: BaseModel) -> None:
        self._encode = row_encoder(model.observation_space)

    def __call__(self, observations: Observations) -> np.ndarray:
        return self._encode(observations)

    def trace(self, observations: Observations) -> tuple[np.ndarray, None]:
        return self._encode(observations), None

    def backward(self, trace: None, gradient: np.ndarray) -> None:
        """There are no weights."""

    def stream(self) -> Stream:
        return _Forgetful(self._encode)


class Autograd:
    """Any extractor, computed by torch. The layers above it still take the fast path."""

    has_weights = has_modes = True

    def __init__(self, model: Any) -> None:
        self._model = model
        self._parameters = list(model.features_extractor.parameters())

    def __call__(self, observations: Observations) -> np.ndarray:
        with torch.no_grad():
            return self.trace(observations)[0]

    def trace(self, observations: Observations) -> tuple[np.ndarray, torch.Tensor]:
        # MKL rounds differently with each alignment, and NumPy's is a matter of chance.
        tensors = map_arrays(lambda array: torch.from_numpy(array).clone(), observations)
        features = self._model.extract_features(tensors, self._model.features_extractor)
        return features.detach().contiguous().numpy(), features

    def backward(self, trace: torch.Tensor, gradient: np.ndarray) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        if trace.requires_grad:
            trace.backward(torch.from_numpy(gradient).clone())

    def stream(self) -> Stream:
        return _Forgetful(self)


class _Forgetful:
    """The stream of an extractor that has no work worth keeping."""

    def __init__(self, extract: Any) -> None:
        self._extract = extract

    def __call__(self, observations: Observations) -> np.ndarray:
        return self._extract(observations)

    def trace(self) -> None:
        return None
