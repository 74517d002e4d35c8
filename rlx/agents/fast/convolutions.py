"""SB3's NatureCNN over the distinct patches of a batch, with a hand-written backward pass."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from rlx.agents.fast.dense import Mlp, as_tensor
from rlx.agents.fast.flat import FlatParameters
from rlx.agents.fast.patches import SHAPES, Patches, PatchStream, Shape, window_order
from rlx.agents.fast.tables import GrowingTable


class _Trace(NamedTuple):
    # The scaled pixels, then the outputs of each convolution.
    activations: list[np.ndarray]
    # For each output of each convolution, the shares that it is the sum of.
    terms: list[np.ndarray]
    linear: list[np.ndarray]


class _Convolution:
    """A convolution and its ReLU, in two moves.

    One product gives each patch's share of an output, for every part of the kernel that it can
    lie under. An output is then a sum of shares. Going back, a share gets the gradients of all
    the outputs that it went into.
    """

    def __init__(
        self, module: nn.Conv2d, flat: FlatParameters, shape: Shape, *, reads_pixels: bool
    ) -> None:
        assert module.bias is not None
        stride, self._reach = shape
        self._parts, self.channels = self._reach**2, module.out_channels
        self._patch_size = module.in_channels * stride**2

        def by_part(vector: torch.Tensor) -> np.ndarray:
            """View the kernels as (part y, part x, output), each laid out like a patch."""
            kernels = flat.view(vector, module.weight).unflatten(3, (-1, stride))
            kernels = kernels.unflatten(2, (-1, stride)).permute(2, 4, 0, 1, 3, 5)
            return (kernels if reads_pixels else kernels.movedim(3, -1)).numpy()

        self._kernels, self._kernel_gradients = by_part(flat.values), by_part(flat.gradient)
        self._bias = flat.view(flat.values, module.bias).numpy()
        self._bias_gradient = flat.view(flat.gradient, module.bias)
        self._matrix = torch.empty(self._parts * self.channels, self._patch_size).T
        self._biases = torch.zeros(self._parts * self.channels)

    def begin(self) -> GrowingTable:
        """Take up the current weights, and return an empty table for their shares."""
        self._matrix.numpy().T.reshape(self._kernels.shape)[:] = self._kernels
        # Every output has one share of the first part, so that one carries the bias.
        self._biases.numpy()[: self.channels] = self._bias
        return GrowingTable(torch.float32, len(self._biases))

    def forward(
        self, shares: GrowingTable, inputs: np.ndarray, windows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add the shares of new patches to the table. Return the windows' outputs and terms."""
        patches = inputs.reshape(-1, self._patch_size)
        added = torch.from_numpy(shares.extend(len(patches)))
        torch.addmm(self._biases, as_tensor(patches), self._matrix, out=added)

        count, height, width = windows.shape
        places, parts = _term_order(height, width, self._reach)
        terms = (windows * self._parts).reshape(count, height * width).take(places, 1, mode="wrap")
        terms += parts
        starts = np.arange(0, terms.size, self._parts, dtype=terms.dtype)
        outputs = _sum_rows(shares.rows.reshape(-1, self.channels), terms.ravel(), starts)
        return outputs.relu_().numpy(), terms.reshape(-1, self._parts)

    def store_gradients(
        self, inputs: np.ndarray, outputs: np.ndarray, terms: np.ndarray, gradient: torch.Tensor
    ) -> torch.Tensor:
        """Use up the gradient of the outputs, and return that of the shares."""
        patches, gradient = inputs.reshape(-1, self._patch_size), gradient.view(outputs.shape)
        through_relu = torch.ops.aten.threshold_backward.grad_input
        through_relu(gradient, torch.from_numpy(outputs), 0, grad_input=gradient)
        torch.sum(gradient, dim=0, out=self._bias_gradient)
        gradient = _sum_rows(gradient.numpy(), *_uses(terms, len(patches))).view(len(patches), -1)
        matrix_gradient = torch.mm(gradient.T, as_tensor(patches))
        self._kernel_gradients[:] = matrix_gradient.numpy().reshape(self._kernels.shape)
        return gradient

    def input_gradient(self, share_gradient: torch.Tensor) -> torch.Tensor:
        return torch.mm(share_gradient, self._matrix.T)


class Convolutions:
    has_weights = True

    def __init__(self, module: NatureCNN, flat: FlatParameters) -> None:
        modules = [layer for layer in module.cnn if isinstance(layer, nn.Conv2d)]
        self._layers = [
            _Convolution(layer, flat, shape, reads_pixels=layer is modules[0])
            for layer, shape in zip(modules, SHAPES, strict=True)
        ]
        self._linear = Mlp(module.linear, flat)

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        return self.stream()(observations)

    def prepare(self, observations: np.ndarray) -> Patches:
        return PatchStream().add(observations)

    def trace(self, prepared: Patches) -> tuple[np.ndarray, _Trace]:
        trace = self.stream().forward(prepared)
        return trace.linear[-1], trace

    def stream(self) -> "_Stream":
        return _Stream(self._layers, self._linear)

    def backward(self, trace: _Trace, gradient: np.ndarray) -> None:
        rows = torch.from_numpy(self._linear.backward(trace.linear, gradient, inputs=True))
        tensor = rows.view(len(rows), self._layers[-1].channels, -1).mT.contiguous()
        for index, layer in reversed(list(enumerate(self._layers))):
            inputs, outputs = trace.activations[index : index + 2]
            tensor = layer.store_gradients(inputs, outputs, trace.terms[index], tensor)
            if index:
                tensor = layer.input_gradient(tensor)


class _Stream:
    """Multiplies only the patches that no earlier batch had."""

    def __init__(self, layers: list[_Convolution], linear: Mlp) -> None:
        self._layers, self._linear = layers, linear
        self._patches = PatchStream()
        self._shares = [layer.begin() for layer in layers]
        self._batches: list[_Trace] = []

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        self._batches.append(self.forward(self._patches.add(observations)))
        return self._batches[-1].linear[-1]

    def forward(self, new: Patches) -> _Trace:
        activations, all_terms = [np.divide(new.pixels, 255, dtype=np.float32)], []
        for layer, shares, windows in zip(self._layers, self._shares, new.windows, strict=True):
            outputs, terms = layer.forward(shares, activations[-1], windows)
            activations.append(outputs)
            all_terms.append(terms)
        # One row per image, channels first, as the linear layer expects.
        images = outputs.reshape(len(windows), -1, layer.channels).mT.reshape(len(windows), -1)
        return _Trace(activations, all_terms, self._linear.trace(images))

    def trace(self) -> tuple[np.ndarray, _Trace]:
        trace = _Trace(*map(_join_batches, zip(*self._batches, strict=True)))
        return trace.linear[-1], trace


def _join_batches(batches: Sequence[list[np.ndarray]]) -> list[np.ndarray]:
    # By torch, whose results need no copy to start on a cache line.
    layers = zip(*batches, strict=True)
    return [torch.cat([*map(torch.from_numpy, layer)]).numpy() for layer in layers]


@cache
def _term_order(height: int, width: int, reach: int) -> tuple[np.ndarray, np.ndarray]:
    """The place in a window, and the part of the kernel, of each term of each of its outputs."""
    places = window_order(height, width, reach, 1).ravel()
    return places, np.arange(len(places), dtype=np.int32) % reach**2


def _sum_rows(table: np.ndarray, rows: np.ndarray, starts: np.ndarray) -> torch.Tensor:
    """Add up the `rows` of a table in runs, which begin at `starts`."""
    tensor = torch.from_numpy
    return torch.embedding_bag(tensor(table), tensor(rows), tensor(starts))[0]


def _uses(terms: np.ndarray, patches: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the outputs that each share is a term of, in runs, and where those begin."""
    outputs, parts = terms.shape
    # Listed part by part, they need sorting only by patch: in 16 bits, NumPy does that by radix.
    keys = (terms.T // parts).astype(np.min_scalar_type(patches), order="C")
    order = keys.ravel().argsort(kind="stable")
    counts = np.bincount(terms.ravel(), minlength=patches * parts)
    return order - order // outputs * outputs, counts.cumsum() - counts
