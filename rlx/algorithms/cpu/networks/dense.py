"""Fully connected networks on NumPy arrays. Each pass is one call of `c/dense.c`.

On a small network, autograd and torch's module calls cost ten times as much as the arithmetic.
"""

from collections.abc import Iterable, Mapping

import numpy as np
from torch import Tensor, nn

from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.kernels import Pointer, ffi, floats
from rlx.algorithms.cpu.networks.parameters import FlatParameters

# The supported activations, and their names in kernels.h.
ACTIVATIONS = {
    nn.Identity: "IDENTITY",
    nn.ReLU: "RELU",
    nn.Tanh: "TANH",
    nn.ELU: "ELU",
    nn.LeakyReLU: "LEAKY_RELU",
}
_CACHE_LINE_BYTES = 64
# How the backward pass of a small network splits its batch; see `DensePass` in kernels.h. The split
# must not depend on the number of threads, since it decides the rounding.
_MAX_SHARDED_PARAMETERS = 1 << 15
_MIN_SHARD_ROWS = 128
_MAX_SHARDS = 32

# For some parameters, the arrays that stand for their values and for their gradient.
Substitutes = Mapping[Tensor, tuple[np.ndarray, np.ndarray]]


class MlpPass:
    """The arrays of a forward and a backward pass. The next batch of the same size reuses them."""

    def __init__(
        self, layers: Pointer, n_members: int, input_shape: tuple[int, ...], for_acting: bool
    ) -> None:
        batch_size, input_width = input_shape
        depth = len(layers) // n_members
        if depth and input_width != layers[0].inputs:
            raise ValueError(f"Expected {layers[0].inputs} inputs, not {input_width}.")
        widths = [layers[index].outputs for index in range(depth)]
        rows = (n_members, batch_size) if n_members > 1 else (batch_size,)
        self.inputs = np.empty(input_shape, np.float32)
        self.input_grad = np.empty((*rows, input_width), np.float32)
        # All layers' activations, and then their gradients.
        self._memory = [aligned_array(n_members * batch_size * sum(widths)) for _ in range(2)]

        # `latent` is the last layer's input. A network without layers returns its inputs.
        self.latent = self.outputs = self.inputs
        self.output_grad = self.input_grad
        end = 0
        for width in widths:
            start, end = end, end + n_members * batch_size * width
            self.latent = self.outputs
            self.outputs, self.output_grad = (
                array[start:end].reshape(*rows, width) for array in self._memory
            )
        # For C code that reads the outputs, and writes their gradient in place.
        self.outputs_pointer = floats(self.outputs)
        self.output_grad_pointer = floats(self.output_grad)

        n_parameters = sum((layers[i].inputs + 1) * layers[i].outputs for i in range(depth))
        n_shards = 1
        if n_parameters <= _MAX_SHARDED_PARAMETERS:
            n_shards = min(batch_size // _MIN_SHARD_ROWS, _MAX_SHARDS)
        size = n_members * n_shards * n_parameters if n_shards > 1 else 0
        self._shard_grads = aligned_array(size)

        fields = {
            "layers": layers,
            "members": n_members,
            "depth": depth,
            "batch_size": batch_size,
            "is_acting": for_acting,
            "inputs": floats(self.inputs),
            "activations": floats(self._memory[0]),
            "activation_grads": floats(self._memory[1]),
            "input_grad": floats(self.input_grad),
            "shards": n_shards,
            "n_parameters": n_parameters,
            "shard_grads": floats(self._shard_grads),
        }
        self.pointer = ffi.new("DensePass *", fields)


class Mlp:
    """Computes sequences of `nn.Linear` modules and activations, whose parameters are in `flat`.

    Several sequences of the same shape form an ensemble. Its members get the same inputs, and its
    outputs have a leading axis for the members.

    The results are overwritten by the next batch of the same size. With `for_acting`, a batch of a
    few rows is computed faster, but is rounded differently from a large one. A convolution
    counts as the linear layer that it applies to one patch.
    """

    def __init__(
        self,
        flat: FlatParameters,
        *members: Iterable[nn.Module],
        for_acting: bool = False,
        substitutes: Substitutes | None = None,
    ) -> None:
        # The C structs point into the memory of these two.
        self._flat, self._substitutes = flat, substitutes or {}
        self._library = kernels.library()
        self._n_members = len(members)
        self._for_acting = for_acting
        layers = [layer for member in members for layer in self._describe_layers(member)]
        self._layers = ffi.new("DenseLayer[]", layers)
        self._passes: dict[tuple[int, ...], MlpPass] = {}

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        return self.forward(inputs).outputs

    def forward(self, inputs: np.ndarray) -> MlpPass:
        """Run the forward pass on a batch, with one row for each sample."""
        mlp_pass = self._pass_for(inputs.shape)
        mlp_pass.inputs[...] = inputs
        self._library.dense_forward(mlp_pass.pointer)
        return mlp_pass

    def forward_joined(self, first: np.ndarray, second: np.ndarray, axis: int) -> MlpPass:
        """Run the forward pass on the concatenation of two arrays, without building that."""
        rows, width = first.shape
        if axis == 0:
            mlp_pass = self._pass_for((rows + len(second), width))
            mlp_pass.inputs[:rows], mlp_pass.inputs[rows:] = first, second
        else:
            mlp_pass = self._pass_for((rows, width + second.shape[1]))
            mlp_pass.inputs[:, :width], mlp_pass.inputs[:, width:] = first, second
        self._library.dense_forward(mlp_pass.pointer)
        return mlp_pass

    def _pass_for(self, input_shape: tuple[int, ...]) -> MlpPass:
        """Return the arrays for batches of this shape."""
        mlp_pass = self._passes.get(input_shape)
        if mlp_pass is None:
            mlp_pass = MlpPass(self._layers, self._n_members, input_shape, self._for_acting)
            self._passes[input_shape] = mlp_pass
        return mlp_pass

    def backward(
        self,
        mlp_pass: MlpPass,
        output_grad: np.ndarray,
        *,
        weight_grads: bool = True,
        input_grad: bool = False,
    ) -> np.ndarray:
        """Backpropagate the gradient of the outputs, which may cover only their first rows.

        With `weight_grads`, store the weights' gradients in `flat.grad`. With `input_grad`, return
        the gradient of the inputs; without it, the result has no meaning.
        """
        rows = output_grad.shape[-2]
        assert 0 < rows <= len(mlp_pass.inputs)
        if output_grad is not mlp_pass.output_grad:
            mlp_pass.output_grad[..., :rows, :] = output_grad
        self._library.dense_backward(mlp_pass.pointer, rows, weight_grads, input_grad)
        if not input_grad:
            return output_grad
        return mlp_pass.input_grad[0, :rows] if self._n_members > 1 else mlp_pass.input_grad[:rows]

    def _describe_layers(self, modules: Iterable[nn.Module]) -> list[dict[str, object]]:
        """Return the fields of a C `DenseLayer` for each linear module and its activation."""
        layers: list[dict[str, object]] = []
        for module in modules:
            if isinstance(module, nn.Linear | nn.Conv2d):
                outputs = len(module.weight)
                layers.append({"inputs": module.weight.numel() // outputs, "outputs": outputs})
                for name in "weight", "bias":
                    parameter = module.get_parameter(name)
                    arrays = self._substitutes.get(parameter) or self._flat.arrays(parameter)
                    layers[-1][name], layers[-1][f"{name}_grad"] = map(floats, arrays)
            else:
                layers[-1]["activation"] = getattr(self._library, ACTIVATIONS[type(module)])
        return layers


def as_floats(array: np.ndarray, size: int) -> Pointer:
    """Point at `size` values of float32 for C code to read. Convert the array if it has to."""
    if array.size != size:
        raise ValueError(f"Expected {size} values, not an array of the shape {array.shape}.")
    return floats(np.ascontiguousarray(array, np.float32))


def aligned_array(size: int) -> np.ndarray:
    """Return float32 memory that starts a cache line, so that few vectors straddle two lines."""
    memory = np.empty(size + _CACHE_LINE_BYTES // 4, np.float32)
    start = -memory.ctypes.data % _CACHE_LINE_BYTES // 4
    return memory[start : start + size]
