"""XQC's batch-normalised layers on NumPy arrays. `c/batch_norm.c` computes each layer."""

from collections.abc import Iterable

import numpy as np
from torch import nn

from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.dense import aligned_array
from rlx.algorithms.cpu.networks.kernels import Pointer, ffi, floats
from rlx.algorithms.cpu.networks.parameters import FlatParameters

# A normalisation, and the linear layer before it. The first one of a network has none.
_Layer = tuple[nn.Linear | None, nn.BatchNorm1d]


class BatchNormPass:
    """The arrays of a forward and a backward pass. The next batch of the same size reuses them."""

    def __init__(self, layers: list[_Layer], flat: FlatParameters, batch_size: int) -> None:
        def new_rows(width: int) -> np.ndarray:
            return aligned_array(batch_size * width).reshape(batch_size, width)

        self.was_training = False
        width = layers[0][1].num_features
        self.inputs = self.outputs = new_rows(width)
        self.input_grad = self.output_grad = new_rows(width)
        self.pointers: list[Pointer] = []
        self._arrays: list[dict[str, np.ndarray]] = []  # The C structs point into these.
        for index, (linear, norm) in enumerate(layers):
            assert norm.running_mean is not None and norm.running_var is not None
            units, arrays = (
                norm.num_features,
                {"inputs": self.outputs, "input_grad": self.output_grad},
            )
            sizes = {"batch_size": batch_size, "n_inputs": self.outputs.shape[1], "units": units}
            if linear is None:  # It has no parameters, so these never change.
                arrays["scale"], arrays["scale_grad"] = np.ones((2, units), np.float32)
                arrays["shift"], arrays["shift_grad"] = np.zeros((2, units), np.float32)
            else:
                arrays["weight"], arrays["weight_grad"] = flat.arrays(linear.weight)
                arrays["scale"], arrays["scale_grad"] = flat.arrays(norm.weight)
                arrays["shift"], arrays["shift_grad"] = flat.arrays(norm.bias)
            arrays["running_mean"] = norm.running_mean.numpy()
            arrays["running_var"] = norm.running_var.numpy()
            arrays["mean"], arrays["inverse_std"] = np.empty((2, units), np.float32)
            arrays["normalized"] = new_rows(units)
            arrays["outputs"] = self.outputs = new_rows(units)
            arrays["output_grad"] = self.output_grad = new_rows(units)
            self._arrays.append(arrays)
            fields = {name: floats(array) for name, array in arrays.items()} | sizes
            follows_relu = index > 1
            self.pointers.append(
                ffi.new("BatchNormPass *", fields | {"has_sparse_inputs": follows_relu})
            )


class BatchNormMlp:
    """Computes the modules that `rlx.agents.xqc.normalized_layers` returns, with ReLUs."""

    def __init__(self, flat: FlatParameters, modules: Iterable[nn.Module]) -> None:
        self._flat, self._library = flat, kernels.library()
        modules = list(modules)
        linears = [module for module in modules if isinstance(module, nn.Linear)]
        self._norms = [module for module in modules if isinstance(module, nn.BatchNorm1d)]
        self._layers: list[_Layer] = list(zip([None, *linears], self._norms, strict=True))
        self._batch_counts = [
            norm.get_buffer("num_batches_tracked").numpy() for norm in self._norms
        ]
        self._passes: dict[int, BatchNormPass] = {}

    def forward(self, inputs: np.ndarray, *, is_training: bool) -> BatchNormPass:
        """Run the forward pass. In training, the batch's own statistics normalise it."""
        if len(inputs) not in self._passes:
            self._passes[len(inputs)] = BatchNormPass(self._layers, self._flat, len(inputs))
        arrays = self._passes[len(inputs)]
        arrays.inputs[...] = inputs
        arrays.was_training = is_training
        for pointer, norm in zip(arrays.pointers, self._norms, strict=True):
            self._library.batch_norm_forward(pointer, is_training, norm.momentum, norm.eps)
        if is_training:
            for count in self._batch_counts:
                count += 1
        return arrays

    def backward(self, arrays: BatchNormPass, output_grad: np.ndarray) -> np.ndarray:
        """Return the inputs' gradient, given that of the outputs' first rows. The others have none.

        After a pass in training, this also stores the gradients of the parameters.
        """
        arrays.output_grad[: len(output_grad)] = output_grad
        arrays.output_grad[len(output_grad) :] = 0
        for pointer in reversed(arrays.pointers):
            self._library.batch_norm_backward(pointer, arrays.was_training)
        return arrays.input_grad


class WeightNormalizer:
    """Does what `rlx.agents.xqc.normalize_weights` does to a network, each time it is called."""

    def __init__(self, flat: FlatParameters, network: nn.Module) -> None:
        weights = [layer.weight for layer in network.modules() if isinstance(layer, nn.Linear)]
        self._matrices = [(floats(flat.arrays(weight)[0]), *weight.shape) for weight in weights]

    def __call__(self) -> None:
        for matrix in self._matrices:
            kernels.library().normalize_rows(*matrix)
