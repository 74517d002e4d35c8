"""SB3's two standard features extractors, with a hand-written backward pass."""

from typing import Any, Protocol

import numpy as np
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from rlx.algorithms.cpu.networks.convolutions import Convolutions
from rlx.algorithms.cpu.networks.flat import FlatParameters


class Stream(Protocol):
    """Extracts features from one batch after another, while the weights stay as they are."""

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        """Return the features of the next batch."""

    def trace(self) -> tuple[np.ndarray, Any] | None:
        """Return `Extractor.trace` of all the batches so far, if that saves work."""


class Extractor(Protocol):
    """A features extractor with a backward pass of its own."""

    has_weights: bool

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        """Return the features of a batch."""

    def trace(self, observations: np.ndarray) -> tuple[np.ndarray, Any]:
        """Return the features, and what `backward` needs."""

    def backward(self, trace: Any, gradient: np.ndarray) -> None:
        """Store the gradients of the weights, given that of the features."""

    def stream(self) -> Stream:
        """Start a stream, which is valid until the weights change."""


def make_extractor(module: nn.Module, flat: FlatParameters) -> Extractor:
    """The fast counterpart of one of SB3's standard extractors."""
    return Convolutions(module, flat) if isinstance(module, NatureCNN) else Flatten()


def as_rows(observations: np.ndarray) -> np.ndarray:
    """Return one float32 row per observation."""
    return observations.reshape(len(observations), -1).astype(np.float32, copy=False)


class Flatten:
    """The extractor that only flattens observations."""

    has_weights = False
    __call__ = staticmethod(as_rows)

    def trace(self, observations: np.ndarray) -> tuple[np.ndarray, None]:
        return as_rows(observations), None

    def backward(self, trace: None, gradient: np.ndarray) -> None:
        """There are no weights."""

    def stream(self) -> Stream:
        return _FlattenStream()


class _FlattenStream:
    __call__ = staticmethod(as_rows)

    def trace(self) -> None:
        """No work was done that could be saved."""
