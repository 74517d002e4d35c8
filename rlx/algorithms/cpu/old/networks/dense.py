"""Fully connected networks on NumPy arrays, computed by `c/dense.c` in one call for each pass.

On a small network, autograd and module dispatch cost ten times the arithmetic.
"""

import ctypes
from collections.abc import Iterable

import numpy as np
from torch import nn

from rlx.algorithms.cpu.old.networks import kernels
from rlx.algorithms.cpu.old.networks.flat import FlatParameters

# In the order in which the C code numbers them.
ACTIVATIONS = (nn.Identity, nn.ReLU, nn.Tanh, nn.ELU, nn.LeakyReLU)


class _Layer(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("weight", "bias", "of_weight", "of_bias")),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs", "activation")),
    )


class _Pass(ctypes.Structure):
    _fields_ = (
        ("layers", ctypes.POINTER(_Layer)),
        *((name, ctypes.c_int64) for name in ("members", "depth", "count", "is_acting")),
        *((name, ctypes.c_void_p) for name in ("inputs", "activations", "gradients", "of_inputs")),
    )


class Trace:
    """The memory of a forward and a backward pass, which each batch of its size uses again."""

    def __init__(
        self, layers: list[_Layer], members: int, shape: tuple[int, ...], acts: bool
    ) -> None:
        own, (count, width) = layers[: len(layers) // members], shape
        if own and width != own[0].inputs:
            raise ValueError(f"Expected {own[0].inputs} inputs, not {width}.")
        leading = (members,) if members > 1 else ()
        self.inputs = np.empty(shape, np.float32)
        self.input_gradient = np.empty((*leading, *shape), np.float32)
        units, end = [self.inputs], 0
        self._memory = np.empty((2, members * count * sum(x.outputs for x in own)), np.float32)
        self.output_gradient = self.input_gradient
        for layer in own:
            start, end = end, end + members * count * layer.outputs
            values, self.output_gradient = self._memory[:, start:end].reshape(
                2, *leading, count, -1
            )
            units.append(values)
        # The last layer's inputs and outputs.
        self.latent, self.outputs = units[-2:] if own else units * 2
        arrays = self.inputs, *self._memory, self.input_gradient
        table, addresses = (_Layer * len(layers))(*layers), [x.ctypes.data for x in arrays]
        self.pointer = ctypes.pointer(_Pass(table, members, len(own), count, acts, *addresses))


class Mlp:
    """Sequences of `nn.Linear` modules and their activations, on the memory of their parameters.

    One sequence is a network. Several, of one shape, are an ensemble: its members get the same
    inputs, and its outputs have a leading axis for them. Results last until the next batch of
    the same size. One that `acts` is quicker on a few rows, but rounds those in another way.
    """

    def __init__(
        self, flat: FlatParameters, *members: Iterable[nn.Module], acts: bool = False
    ) -> None:
        self._flat, self._library, self._members = flat, kernels.library(), len(members)
        self._layers = [layer for member in members for layer in _describe(member, flat)]
        self._traces: dict[tuple[int, ...], Trace] = {}
        self._acts = acts

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self.trace(inputs).outputs

    def trace(self, inputs: np.ndarray) -> Trace:
        """The forward pass over rows of inputs."""
        trace = self._traces.get(inputs.shape)
        if trace is None:
            trace = Trace(self._layers, self._members, inputs.shape, self._acts)
            self._traces[inputs.shape] = trace
        trace.inputs[...] = inputs
        self._library.dense_forward(trace.pointer)
        return trace

    def backward(
        self, trace: Trace, gradient: np.ndarray, *, weights: bool = True, inputs: bool = False
    ) -> np.ndarray:
        """Go back from the gradient of the outputs, which may be of their first rows only.

        Stores the gradients of the `weights` if asked, and returns that of the `inputs` if asked.
        """
        rows = gradient.shape[-2]
        assert 0 < rows <= len(trace.inputs)
        trace.output_gradient[..., :rows, :] = gradient
        self._library.dense_backward(trace.pointer, rows, weights, inputs)
        if not inputs:
            return gradient
        result = trace.input_gradient[..., :rows, :]
        return np.add.reduce(result) if self._members > 1 else result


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
