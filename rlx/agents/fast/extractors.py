"""SB3's two standard features extractors, with a hand-written backward pass."""

from typing import Any, Protocol

import numpy as np
import torch
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from rlx.agents.fast.dense import Dense, Mlp
from rlx.agents.fast.flat import FlatParameters
from rlx.agents.fast.patches import BLOCK, GrowingTable, Patches, PatchStream, find_patches


class Stream(Protocol):
    """Extracts features from one batch after another, while the weights stay as they are."""

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        """Return the features of the next batch."""

    def trace(self) -> tuple[np.ndarray, Any] | None:
        """Return `Extractor.trace` of all the batches so far, if that saves work."""


class Extractor(Protocol):
    has_weights: bool

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        """Return the features of a batch."""

    def prepare(self, observations: np.ndarray) -> Any:
        """Return the batch as `trace` wants it. Indexing the result selects a minibatch."""

    def trace(self, prepared: Any) -> tuple[np.ndarray, Any]:
        """Return the features, and what `backward` needs."""

    def backward(self, trace: Any, gradient: np.ndarray) -> None:
        """Store the gradients of the weights, given that of the features."""

    def stream(self) -> Stream: ...


def make_extractor(module: nn.Module, flat: FlatParameters) -> Extractor:
    return Convolutions(module, flat) if isinstance(module, NatureCNN) else Flatten()


def as_rows(observations: np.ndarray) -> np.ndarray:
    """Return one float32 row per observation."""
    return observations.reshape(len(observations), -1).astype(np.float32, copy=False)


class Flatten:
    has_weights = False
    __call__ = prepare = staticmethod(as_rows)

    def trace(self, prepared: np.ndarray) -> tuple[np.ndarray, None]:
        return prepared, None

    def backward(self, trace: None, gradient: np.ndarray) -> None:
        """There are no weights."""

    def stream(self) -> Stream:
        return _FlattenStream()


class _FlattenStream:
    __call__ = staticmethod(as_rows)

    def trace(self) -> None:
        """No work was done that could be saved."""


_Trace = tuple[list[np.ndarray], list[tuple[np.ndarray, np.ndarray]], list[np.ndarray]]


class Convolutions:
    """NatureCNN, with each convolution as a dense layer over the distinct patches of the batch.

    Going back, a patch gets the sum of the gradients of all the places where it occurs.
    """

    has_weights = True

    def __init__(self, module: NatureCNN, flat: FlatParameters) -> None:
        convolutions = [layer for layer in module.cnn if isinstance(layer, nn.Conv2d)]
        self._layers = [Dense(layer, flat, nn.ReLU) for layer in convolutions]
        self._linear = Mlp(module.linear, flat)
        # The first layer reads whole blocks, so it works on a copy of its kernels in that order.
        first = self._layers[0]
        self._kernels = _by_block(first.weight)
        self._kernel_gradients = _by_block(first.weight_gradient)
        first.weight = torch.empty(first.weight.shape).numpy()
        first.weight_gradient = torch.empty(first.weight.shape).numpy()

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        return self.trace(find_patches(observations))[0]

    def prepare(self, observations: np.ndarray) -> Patches:
        return find_patches(observations)

    def trace(self, prepared: Patches) -> tuple[np.ndarray, _Trace]:
        self._refresh_kernels()
        outputs = _scale(prepared.blocks)
        steps = []
        for layer, windows in zip(self._layers, prepared.windows[:-1], strict=True):
            inputs = _gather(outputs, windows).flatten(1).numpy()
            outputs = layer.forward(inputs)
            steps.append((inputs, outputs))
        linear = self._linear.trace(_flatten_images(outputs, prepared.windows[-1]))
        return linear[-1], (prepared.windows, steps, linear)

    def stream(self) -> Stream:
        self._refresh_kernels()
        return _ConvolutionStream(self._layers, self._linear)

    def _refresh_kernels(self) -> None:
        self._layers[0].weight.reshape(self._kernels.shape)[:] = self._kernels

    def backward(self, trace: _Trace, gradient: np.ndarray) -> None:
        windows, steps, linear = trace
        gradient = self._linear.backward(linear, gradient, inputs=True)
        positions = windows[-1].shape[1]
        gradient = gradient.reshape(len(gradient), -1, positions).transpose(0, 2, 1)
        for index in reversed(range(len(steps))):
            layer, (inputs, outputs) = self._layers[index], steps[index]
            gradient = _sum_by_row(gradient, windows[index + 1], outputs.shape)
            layer.undo_activation(outputs, gradient)
            layer.store_gradients(inputs, gradient)
            if index:
                gradient = layer.input_gradient(gradient)
        self._kernel_gradients[:] = self._layers[0].weight_gradient.reshape(self._kernels.shape)


class _ConvolutionStream:
    """Computes only the patches that no earlier batch had."""

    def __init__(self, layers: list[Dense], linear: Mlp) -> None:
        self._layers, self._linear = layers, linear
        self._patches = PatchStream()
        self._outputs = [GrowingTable() for _ in self._patches.tables]
        self._batches: list[list[np.ndarray]] = []

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        new = self._patches.add(observations)
        self._outputs[0].append(_scale(new.blocks))
        for index, layer in enumerate(self._layers):
            inputs = _gather(self._outputs[index].rows, new.windows[index]).flatten(1).numpy()
            self._outputs[index + 1].append(layer.forward(inputs))
        linear = self._linear.trace(_flatten_images(self._outputs[-1].rows, new.windows[-1]))
        self._batches.append([new.windows[-1], *linear])
        return linear[-1]

    def trace(self) -> tuple[np.ndarray, _Trace]:
        images, *linear = (np.concatenate(parts) for parts in zip(*self._batches, strict=True))
        windows = [table.rows for table in self._patches.tables[1:]]
        outputs = [table.rows for table in self._outputs]
        steps = [
            (_gather(outputs[index], each).flatten(1).numpy(), outputs[index + 1])
            for index, each in enumerate(windows)
        ]
        return linear[-1], ([*windows, images], steps, linear)


def _scale(pixels: np.ndarray) -> np.ndarray:
    return np.divide(pixels, np.float32(255), dtype=np.float32)


def _flatten_images(table: np.ndarray, images: np.ndarray) -> np.ndarray:
    """One row per image, channels first, as the linear layer expects."""
    return _gather(table, images).transpose(1, 2).flatten(1).numpy()


def _by_block(kernels: np.ndarray) -> np.ndarray:
    """View 8x8 channels-last kernels as (output, block y, block x, channel, y, x)."""
    return kernels.reshape(len(kernels), 2, BLOCK, 2, BLOCK, -1).transpose(0, 1, 3, 5, 2, 4)


def _gather(table: np.ndarray, windows: np.ndarray) -> torch.Tensor:
    return torch.embedding(torch.from_numpy(table), torch.from_numpy(windows))


def _sum_by_row(gradient: np.ndarray, windows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The backward pass of `_gather` from a table of this shape."""
    rows = torch.from_numpy(gradient).reshape(windows.size, shape[1])
    # Twice as fast as `scatter_add_`, because NumPy sorts 16-bit numbers by radix.
    ids = windows.ravel()
    order = torch.from_numpy(ids.astype(np.min_scalar_type(shape[0])).argsort(kind="stable"))
    counts = np.bincount(ids, minlength=shape[0])
    starts = torch.from_numpy(counts.cumsum() - counts)
    return nn.functional.embedding_bag(order, rows, starts, mode="sum").numpy()
