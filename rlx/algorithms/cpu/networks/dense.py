"""Fully connected layers with a hand-written backward pass, on NumPy arrays.

On a small network, autograd and module dispatch cost ten times the arithmetic. Small batches
are computed by NumPy, which has the cheaper calls; large ones by torch, which has threads.
"""

import functools
from collections.abc import Iterable

import numpy as np
import torch
from torch import nn

from rlx.algorithms.cpu.networks.flat import FlatParameters

ACTIVATIONS = (nn.ReLU, nn.Tanh)
# Weights plus activations, in floats, from which a layer is worth torch's cost per call.
LARGE = 50_000


def as_tensor(array: np.ndarray) -> torch.Tensor:
    """View an array as a tensor, or copy it if it does not start on a cache line.

    MKL rounds differently with each alignment, and NumPy's is a matter of chance, which would
    make two runs with one seed differ.
    """
    tensor = torch.from_numpy(array)
    return tensor.clone() if tensor.data_ptr() % 64 else tensor


class Dense:
    """`activation(inputs @ weight.T + bias)`, on the memory of a module's parameters.

    If `flat` holds an `ensemble` of that many networks of one shape, and the module belongs to
    the first, then this is the layer of them all, and its arrays have a leading axis for them.
    """

    def __init__(
        self,
        module: nn.Linear,
        flat: FlatParameters,
        activation: type | None = None,
        ensemble: int | None = None,
    ) -> None:
        assert module.bias is not None
        self.activation = activation
        shape = (ensemble, -1) if ensemble else (-1,)
        values, gradient = flat.values.view(shape), flat.gradient.view(shape)
        self.weight = flat.view(values, module.weight).numpy()
        self.weight_gradient = flat.view(gradient, module.weight).numpy()
        self.bias = flat.view(values, module.bias).unsqueeze(-2).numpy()
        self.bias_gradient = flat.view(gradient, module.bias).numpy()
        self._large_batch = (LARGE - module.weight.numel()) / sum(self.weight.shape[-2:])

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        """Return the layer's outputs."""
        if inputs.shape[-2] >= self._large_batch:
            return self._forward_large(as_tensor(inputs)).numpy()
        outputs = inputs @ self.weight.mT
        outputs += self.bias
        if self.activation is nn.Tanh:
            np.tanh(outputs, out=outputs)
        elif self.activation is nn.ReLU:
            np.maximum(outputs, 0.0, out=outputs)
        return outputs

    def _forward_large(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs = _product(inputs, torch.from_numpy(self.weight.mT))
        outputs += torch.from_numpy(self.bias)
        if self.activation is nn.Tanh:
            outputs.tanh_()
        elif self.activation is nn.ReLU:
            outputs.relu_()
        return outputs

    def undo_activation(self, outputs: np.ndarray, gradient: np.ndarray) -> None:
        """Turn the gradient of the outputs into that before the activation, in place."""
        if self.activation is None:
            return
        if outputs.shape[-2] >= self._large_batch:
            result, tensor = torch.from_numpy(outputs), torch.from_numpy(gradient)
            if self.activation is nn.Tanh:
                torch.ops.aten.tanh_backward.grad_input(tensor, result, grad_input=tensor)
            else:
                torch.ops.aten.threshold_backward.grad_input(tensor, result, 0, grad_input=tensor)
        elif self.activation is nn.Tanh:
            gradient *= 1.0 - outputs * outputs
        else:
            gradient *= outputs > 0.0

    def store_gradients(self, inputs: np.ndarray, gradient: np.ndarray) -> None:
        """Write the gradients of weight and bias, given that before the activation."""
        if inputs.shape[-2] >= self._large_batch:
            tensor, result = as_tensor(gradient), torch.from_numpy(self.weight_gradient)
            if result.ndim == 2:
                torch.mm(tensor.T, as_tensor(inputs), out=result)
            else:
                result.copy_(_product(tensor.mT, as_tensor(inputs)))
            torch.sum(tensor, dim=-2, out=torch.from_numpy(self.bias_gradient))
        else:
            np.matmul(gradient.mT, inputs, out=self.weight_gradient)
            np.add.reduce(gradient, axis=-2, out=self.bias_gradient)

    def input_gradient(self, gradient: np.ndarray) -> np.ndarray:
        """Return the gradient of the inputs, given that before the activation."""
        if gradient.shape[-2] >= self._large_batch:
            return _product(as_tensor(gradient), torch.from_numpy(self.weight)).numpy()
        # NumPy's matmul is slow where the shared axis has one element.
        return gradient * self.weight if gradient.shape[-1] == 1 else gradient @ self.weight


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    # In an ensemble each thread keeps to one network, whose numbers then stay in its own cache.
    return torch.mm(left, right) if right.ndim == 2 else torch.bmm(left, right)


class Mlp:
    """A sequence of `nn.Linear` modules and their activations."""

    def __init__(
        self, modules: Iterable[nn.Module], flat: FlatParameters, ensemble: int | None = None
    ) -> None:
        self.layers: list[Dense] = []
        for module in modules:
            if isinstance(module, nn.Linear):
                self.layers.append(Dense(module, flat, ensemble=ensemble))
            else:
                assert type(module) in ACTIVATIONS
                self.layers[-1].activation = type(module)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        for layer in self.layers:
            inputs = layer.forward(inputs)
        return inputs

    def trace(self, inputs: np.ndarray) -> list[np.ndarray]:
        """Return the inputs and each layer's outputs: what `backward` needs."""
        trace = [inputs]
        for layer in self.layers:
            trace.append(layer.forward(trace[-1]))
        return trace

    def backward(
        self,
        trace: list[np.ndarray],
        gradient: np.ndarray,
        *,
        weights: bool = True,
        inputs: bool = False,
    ) -> np.ndarray:
        """Propagate the gradient of the outputs, which is overwritten.

        Stores the gradients of the `weights` if asked, and returns that of the `inputs` if asked.
        """
        for index in range(len(self.layers) - 1, -1, -1):
            layer = self.layers[index]
            layer.undo_activation(trace[index + 1], gradient)
            if weights:
                layer.store_gradients(trace[index], gradient)
            if index or inputs:
                gradient = layer.input_gradient(gradient)
        return gradient


@functools.cache
def backward_kernels_work() -> bool:
    """Whether torch still has the unlisted kernels that large batches use, with these arguments."""
    through_tanh, through_relu, outputs = torch.ones(2), torch.ones(2), torch.tensor([0.5, 0.0])
    try:
        torch.ops.aten.tanh_backward.grad_input(through_tanh, outputs, grad_input=through_tanh)
        torch.ops.aten.threshold_backward.grad_input(
            through_relu, outputs, 0, grad_input=through_relu
        )
    except Exception:
        return False
    return [*through_tanh.tolist(), *through_relu.tolist()] == [0.75, 1.0, 1.0, 0.0]
