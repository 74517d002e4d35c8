"""Fully connected networks on NumPy arrays, computed by `c/dense.c` in one call for each pass.

On a small network, autograd and module dispatch cost ten times the arithmetic.
"""

import ctypes
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from torch import nn

from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.flat import FlatParameters

# In the order in which the C code numbers them.
ACTIVATIONS = (nn.Identity, nn.ReLU, nn.Tanh, nn.ELU, nn.LeakyReLU)


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weight", "bias", "of_weight", "of_bias")),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs", "activation")),
    )


class _Ensemble(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.POINTER(_Layer)),
        ("members", ctypes.c_int64),
        ("depth", ctypes.c_int64),
    )


class Trace(NamedTuple):
    """A forward pass, with all that its backward pass needs."""

    inputs: np.ndarray
    activations: np.ndarray
    outputs: np.ndarray


class Mlp:
    """Sequences of `nn.Linear` modules and their activations, on the memory of their parameters.

    One sequence is a network. Several, of one shape, are an ensemble: its members get the same
    inputs, and its outputs have a leading axis for them.
    """

    def __init__(self, flat: FlatParameters, *members: Iterable[nn.Module]) -> None:
        self._flat, self._library = flat, kernels.library()
        layers = [layer for member in members for layer in _describe(member, flat)]
        self._layers = layers[: len(layers) // len(members)]
        table = (_Layer * len(layers))(*layers)
        self._ensemble = ctypes.pointer(_Ensemble(table, len(members), len(self._layers)))
        self._members = (len(members),) if len(members) > 1 else ()
        sizes = [len(members) * layer.outputs for layer in self._layers]
        self._units, self._hidden = sum(sizes), sum(sizes[:-1])
        self._inputs: int = layers[0].inputs if layers else 0
        self._outputs: int = layers[-1].outputs if layers else 0

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self.trace(inputs).outputs

    def trace(self, inputs: np.ndarray) -> Trace:
        """The forward pass over contiguous rows of float32."""
        if not self._layers:
            return Trace(inputs, inputs, inputs)
        count, width = inputs.shape
        if width != self._inputs or inputs.dtype != np.float32:
            raise ValueError(f"Expected {self._inputs} float32 inputs, not {width} {inputs.dtype}.")
        activations = np.empty(count * self._units, np.float32)
        self._library.dense_forward(self._ensemble, inputs, activations, count)
        outputs = activations[count * self._hidden :].reshape(*self._members, count, self._outputs)
        return Trace(inputs, activations, outputs)

    def latent(self, trace: Trace) -> np.ndarray:
        """The inputs of one network's last layer."""
        if len(self._layers) == 1:
            return trace.inputs
        count, width = len(trace.inputs), self._layers[-1].inputs
        hidden = trace.activations[: count * self._hidden]
        return hidden[-count * width :].reshape(count, width)

    def backward(
        self, trace: Trace, gradient: np.ndarray, *, weights: bool = True, inputs: bool = False
    ) -> np.ndarray:
        """Go back from the gradient of the outputs, which may be of their first rows only.

        Stores the gradients of the `weights` if asked, and returns that of the `inputs` if asked.
        """
        if not self._layers:
            return gradient
        count, rows = len(trace.inputs), gradient.shape[-2]
        assert 0 < rows <= count
        gradients = np.empty(rows * self._units, np.float32)
        gradients[rows * self._hidden :] = gradient.ravel()
        result = np.empty((*self._members, rows, self._inputs), np.float32) if inputs else None
        self._library.dense_backward(
            self._ensemble, trace.inputs, trace.activations, count, gradients, rows, weights, result
        )
        if result is None:
            return gradient
        return result.sum(axis=0) if self._members else result


def _describe(modules: Iterable[nn.Module], flat: FlatParameters) -> list[_Layer]:
    layers: list[_Layer] = []
    for module in modules:
        if isinstance(module, nn.Linear):
            assert module.bias is not None
            parts = [
                flat.view(vector, parameter)
                for vector in (flat.values, flat.gradient)
                for parameter in (module.weight, module.bias)
            ]
            assert all(part.is_contiguous() for part in parts)
            addresses = [part.data_ptr() for part in parts]
            layers.append(_Layer(*addresses, module.in_features, module.out_features))
        else:
            layers[-1].activation = ACTIVATIONS.index(type(module))
    return layers
