"""Features extractors on NumPy arrays: SB3's standard ones by hand, and any other by autograd."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from gymnasium import Space, spaces
from stable_baselines3.common import torch_layers
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import is_image_space

from rlx.agents.networks import DataEfficientCNN
from rlx.algorithms.cpu.networks.convolutions import CnnExtractor, Forward
from rlx.algorithms.cpu.networks.tiles import TileExtractor
from rlx.envs.vector.base import map_nested

# A batch of observations: an array, or for a Dict space a dict of arrays. Only the space tells
# which, so a type checker cannot.
Observations: TypeAlias = Any
Stream = Callable[[Observations], np.ndarray]


class Extractor(Protocol):
    """Turns a batch of observations into a row of features for each."""

    has_weights: bool
    depends_on_mode: bool  # whether it may differ between training and evaluation, as dropout does

    def __call__(self, observations: Observations) -> np.ndarray:
        """Return the features."""

    def forward(self, observations: Observations) -> Forward:
        """Return the features and their backward function."""

    def stream(self) -> Stream:
        """Return a function like `__call__` that may cache its work until the weights change."""


class FlattenExtractor:
    """Flattens observations, and encodes discrete ones as one-hot vectors."""

    has_weights = depends_on_mode = False

    def __init__(self, space: Space[Any]) -> None:
        self._flatten = _make_flattener(space)

    def __call__(self, observations: Observations) -> np.ndarray:
        return self._flatten(observations)

    def forward(self, observations: Observations) -> Forward:
        return self._flatten(observations), no_backward

    def stream(self) -> Stream:
        return self._flatten


class TorchExtractor:
    """Runs any extractor in torch, with autograd. The layers above it still use the C code."""

    has_weights = depends_on_mode = True

    def __init__(self, model: BaseModel) -> None:
        assert model.features_extractor is not None
        self._model, self._module = model, model.features_extractor
        self._parameters = list(self._module.parameters())

    def __call__(self, observations: Observations) -> np.ndarray:
        with torch.no_grad():
            return self.forward(observations)[0]

    def forward(self, observations: Observations) -> Forward:
        # MKL's rounding depends on memory alignment. A clone has torch's, and NumPy's varies.
        tensors = map_nested(lambda array: torch.from_numpy(array).clone(), observations)
        features = self._model.extract_features(tensors, self._module)
        return features.detach().contiguous().numpy(), partial(self._backward, features)

    def stream(self) -> Stream:
        return self

    def _backward(self, features: torch.Tensor, feature_grad: np.ndarray) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        if features.requires_grad:
            features.backward(torch.from_numpy(feature_grad).clone())


def choose_extractor(space: Space[Any], policy_kwargs: Mapping[str, Any]) -> type[Extractor]:
    """Return the class that computes the features of a policy with these arguments."""
    sb3_class = policy_kwargs["features_extractor_class"]
    extractor_kwargs = policy_kwargs.get("features_extractor_kwargs") or {}
    is_normalized = bool(extractor_kwargs.get("normalized_image"))
    parts = list(space.values()) if isinstance(space, spaces.Dict) else [space]
    has_images = any(is_image_space(part, normalized_image=is_normalized) for part in parts)
    scales_pixels = is_image_space(space) and policy_kwargs.get("normalize_images", True)
    only_flattens = sb3_class in (torch_layers.FlattenExtractor, torch_layers.CombinedExtractor)
    if only_flattens and not has_images:
        return FlattenExtractor
    if sb3_class is torch_layers.NatureCNN and scales_pixels:
        return CnnExtractor
    if sb3_class is DataEfficientCNN and scales_pixels:
        return TileExtractor
    return TorchExtractor


def no_backward(feature_grad: np.ndarray) -> None:
    """Do nothing. This is the backward function of features that depend on no weights."""


def _make_flattener(space: Space[Any]) -> Stream:
    """Return a function that gives new float32 rows, as SB3's preprocessing and flattening do."""
    if isinstance(space, spaces.Dict):
        parts = [(key, _make_flattener(part)) for key, part in space.items()]
        return lambda batch: np.concatenate([flatten(batch[key]) for key, flatten in parts], axis=1)
    if isinstance(space, spaces.Discrete):
        return _OneHot(np.array([space.n]))
    if isinstance(space, spaces.MultiDiscrete):
        return _OneHot(space.nvec.ravel())
    if len(space.shape or ()) == 1:
        return lambda batch: batch.astype(np.float32)
    return lambda batch: batch.astype(np.float32, order="C").reshape(len(batch), -1)


class _OneHot:
    """Encodes discrete values, with `sizes` possibilities each, as one-hot vectors side by side."""

    def __init__(self, sizes: np.ndarray) -> None:
        self._sizes, self._width = sizes.astype(np.uint64), int(sizes.sum())
        self._starts = np.cumsum(sizes, dtype=np.int64) - sizes.astype(np.int64)

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        values = batch.astype(np.int64, order="C").reshape(len(batch), -1)
        # Read as unsigned, a negative number is too large as well.
        is_outside = values.view(np.uint64) >= self._sizes
        if np.count_nonzero(is_outside):
            raise ValueError(
                f"The observation {values[is_outside][0]} lies outside its discrete space. "
                "Fix the environment, or its observation_space."
            )
        rows = np.zeros((len(batch), self._width), np.float32)
        rows[np.arange(len(batch))[:, None], values + self._starts] = 1
        return rows
