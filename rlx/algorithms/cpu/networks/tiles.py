"""`DataEfficientCNN` on NumPy arrays. `c/tiles.c` explains why it is two linear layers."""

import numpy as np
from torch import nn

from rlx.agents.networks import DataEfficientCNN
from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.convolutions import Forward
from rlx.algorithms.cpu.networks.dense import Mlp
from rlx.algorithms.cpu.networks.kernels import ffi, floats
from rlx.algorithms.cpu.networks.parameters import FlatParameters

_PARTS = 8  # of a batch, each of which a thread can take


class TileExtractor:
    """Computes a `DataEfficientCNN`."""

    has_weights = True
    depends_on_mode = False

    def __init__(
        self, module: DataEfficientCNN, flat: FlatParameters, image_shape: tuple[int, ...]
    ) -> None:
        first, second = module.first, module.second
        assert first.bias is not None
        self._library, self._image_shape = kernels.library(), image_shape
        self._n_tiles = module.features_dim // second.out_channels
        weight, self._weight_grad = flat.arrays(first.weight)
        bias, self._bias_grad = flat.arrays(first.bias)
        self._patches = np.empty(
            (_PARTS, self._n_tiles * module.SIDE**2, weight[0].size), np.float32
        )
        self._first = ffi.new(
            "TileConvolution *",
            [floats(weight), floats(bias), *image_shape, len(bias), _PARTS, floats(self._patches)],
        )

        # The first layer's outputs have the channels last, so the second needs a reordered copy.
        self._filters, self._filter_grad = (
            np.moveaxis(array, 1, -1) for array in flat.arrays(second.weight)
        )
        self._matrix, self._matrix_grad = np.empty((2, *self._filters.shape), np.float32)
        substitutes = {second.weight: (self._matrix, self._matrix_grad)}
        # A pass that awaits its backward pass must not share its arrays with one that does not.
        self._second, self._second_with_grad = (
            Mlp(flat, [second, nn.ReLU()], substitutes=substitutes) for _ in range(2)
        )

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        return self._forward(observations, self._second)[0]

    def forward(self, observations: np.ndarray) -> Forward:
        return self._forward(observations, self._second_with_grad)

    def stream(self) -> "TileExtractor":
        return self

    def _forward(self, observations: np.ndarray, second: Mlp) -> Forward:
        images, count = np.ascontiguousarray(observations, np.uint8), len(observations)
        if images.shape[1:] != self._image_shape:
            raise ValueError(
                f"Expected images of shape {self._image_shape}, not {images.shape[1:]}."
            )
        pixels = ffi.from_buffer("uint8_t[]", images)
        tiles = np.empty((count * self._n_tiles, self._matrix[0].size), np.float32)
        self._library.tile_convolution_forward(self._first, pixels, count, floats(tiles))
        self._matrix[:] = self._filters
        mlp_pass = second.forward(tiles)

        def backward(feature_grad: np.ndarray) -> None:
            output_grad = _transpose_rows(feature_grad, len(self._matrix)).reshape(len(tiles), -1)
            tile_grad = second.backward(mlp_pass, output_grad, input_grad=True)
            self._filter_grad[:] = self._matrix_grad
            weight_grads = np.empty((count, *self._weight_grad.shape), np.float32)
            bias_grads = np.empty((count, *self._bias_grad.shape), np.float32)
            arrays = tiles, tile_grad, weight_grads, bias_grads
            self._library.tile_convolution_backward(
                self._first, pixels, count, *map(floats, arrays)
            )
            weight_grads.sum(axis=0, out=self._weight_grad)
            bias_grads.sum(axis=0, out=self._bias_grad)

        # torch's features have the channels first.
        return _transpose_rows(mlp_pass.outputs.reshape(count, -1), self._n_tiles), backward


def _transpose_rows(rows: np.ndarray, lines: int) -> np.ndarray:
    """Return a copy in which each row, a matrix of `lines` lines, is transposed."""
    return rows.reshape(len(rows), lines, -1).transpose(0, 2, 1).copy().reshape(len(rows), -1)
