"""SB3's NatureCNN, computed only on the distinct patches of its images. `c/cnn.c` explains how."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn
from torch.overrides import TorchFunctionMode

from rlx.algorithms.cpu.networks import kernels
from rlx.algorithms.cpu.networks.kernels import ffi, floats
from rlx.algorithms.cpu.networks.parameters import FlatParameters

# The result of a forward pass, and the function that takes the result's gradient and stores the
# gradient of the weights.
Forward = tuple[np.ndarray, Callable[[np.ndarray], None]]

# The kernel size, stride and channels of each convolution. The C code assumes these.
_CONV_SHAPES = [(8, 4, 32), (4, 2, 64), (3, 1, 64)]
# torch is faster on a batch that has more images, and a larger share of distinct patches, than
# these. That share is about 0.2 on Atari, and 0.9 on Doom.
_LARGE_BATCH = 64
_MAX_DISTINCT_FRACTION = 0.7


class CnnExtractor:
    """Computes a NatureCNN. Call `reorder_weights` on the module before building `flat`."""

    has_weights = True
    depends_on_mode = False

    def __init__(
        self, module: NatureCNN, flat: FlatParameters, image_shape: tuple[int, ...]
    ) -> None:
        convs = [layer for layer in module.cnn if isinstance(layer, nn.Conv2d)]
        assert [(c.kernel_size[0], c.stride[0], c.out_channels) for c in convs] == _CONV_SHAPES
        self._module, self._flat, self._image_shape = module, flat, image_shape
        self._weights = _CWeights(module, flat, flat.values)
        self._grads = _CWeights(module, flat, flat.grad)
        first, *_, last = (flat.view(flat.values, p) for p in module.cnn.parameters())
        start, end = first.storage_offset(), last.storage_offset() + last.numel()
        self._filters = flat.values.numpy()[start:end]

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return self.forward(observations)[0]

    def forward(self, observations: np.ndarray) -> Forward:
        if _is_faster_in_torch(len(observations), observations):
            images = torch.from_numpy(observations).contiguous(memory_format=torch.channels_last)
            features = self._module(images / 255.0)
            return features.detach().numpy(), partial(self._backward_in_torch, features)
        stream = self.stream()
        return stream(observations), stream.backward

    def stream(self) -> "CnnStream":
        for filters, matrix in self._weights.conv_matrices:
            matrix[:] = filters
        return CnnStream(self._weights, self._grads, self._image_shape, self._module.features_dim)

    def filter_bytes(self) -> bytes:
        """Return a copy of the convolutions' weights, on which a stream's cache depends."""
        return self._filters.tobytes()

    def _backward_in_torch(self, features: torch.Tensor, feature_grad: np.ndarray) -> None:
        parameters = list(self._module.parameters())
        grads = torch.autograd.grad(features, parameters, torch.from_numpy(feature_grad))
        for parameter, grad in zip(parameters, grads, strict=True):
            self._flat.view(self._flat.grad, parameter).copy_(grad)


class CnnStream:
    """Computes the features of one batch after another, and skips the patches that it has seen."""

    def __init__(
        self, weights: "_CWeights", grads: "_CWeights", image_shape: tuple[int, ...], width: int
    ) -> None:
        self._library = kernels.library()
        self._weights, self._grads = weights, grads
        self._image_shape, self._width = image_shape, width
        self._features: list[np.ndarray] = []
        cnn = self._library.cnn_create(weights.pointer, *image_shape, width)
        _check_allocation(cnn != ffi.NULL)
        self._cnn = ffi.gc(cnn, self._library.cnn_free)

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        images = np.ascontiguousarray(observations, np.uint8)
        if images.shape[1:] != self._image_shape:
            raise ValueError(
                f"Expected images of shape {self._image_shape}, not {images.shape[1:]}."
            )
        features = np.empty((len(images), self._width), np.float32)
        pixels = ffi.from_buffer("uint8_t[]", images)
        succeeded = self._library.cnn_forward(self._cnn, pixels, len(images), floats(features))
        _check_allocation(succeeded)
        self._features.append(features)
        self._latest_images = images
        return features

    def forward_so_far(self) -> Forward | None:
        """Return the forward pass over all batches so far, or None if torch would be faster."""
        features = np.concatenate(self._features)
        if _is_faster_in_torch(len(features), self._latest_images):
            return None
        return features, self.backward

    def backward(self, feature_grad: np.ndarray) -> None:
        """Backpropagate the gradient of the features of the stream's first images."""
        grad = np.ascontiguousarray(feature_grad, np.float32)
        assert 0 < len(grad) <= sum(map(len, self._features))
        assert grad.shape[1:] == (self._width,)
        _check_allocation(
            self._library.cnn_backward(self._cnn, floats(grad), len(grad), self._grads.pointer)
        )
        for filters, matrix in self._grads.conv_matrices:
            filters[:] = matrix


class _CWeights:
    """A NatureCNN's weights, or their gradients, in the layout of the C code.

    The linear layer and the biases are views of `vector`. Each convolution needs a copy with its
    axes reordered: `conv_matrices` has pairs of the view and the copy.
    """

    def __init__(self, module: NatureCNN, flat: FlatParameters, vector: torch.Tensor) -> None:
        self.conv_matrices: list[tuple[np.ndarray, np.ndarray]] = []
        layers = []
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                filters = _split_into_patches(flat.view(vector, layer.weight), layer.stride[0])
                if layer is not module.cnn[0]:
                    filters = filters.movedim(0, 2)  # The inputs of these have channels last.
                matrix = torch.empty(filters.shape).numpy()
                self.conv_matrices.append((filters.numpy(), matrix))
            elif isinstance(layer, nn.Linear):
                matrix = flat.view(vector, layer.weight).T.numpy()
            else:
                continue
            assert layer.bias is not None
            layers.append((floats(matrix), floats(flat.view(vector, layer.bias).numpy())))
        self.pointer = ffi.new("CnnWeights[]", layers)


def reorder_weights(extractor: NatureCNN) -> None:
    """Change the memory order of a NatureCNN's weights. Their shapes and values stay the same."""
    # This suits torch's convolutions, which take the images that do not repeat.
    extractor.cnn.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    # With a row for each input, the C code need not read the weights of an input that is zero.
    linear = extractor.linear[0]
    assert isinstance(linear, nn.Linear)
    linear.weight.data = linear.weight.data.T.contiguous().T


class ContiguousWeights(TorchFunctionMode):
    """A context in which users' code can flatten the weights that `reorder_weights` has changed.

    torch would refuse a `view` of such a weight, and `flatten` would return a copy whose edits are
    lost. Here both work on a contiguous copy, and its edits are copied back when the context ends.
    """

    _RESHAPES = ("view", "view_as", "reshape", "reshape_as", "flatten", "ravel")

    def __init__(self, flats: list[FlatParameters]) -> None:
        super().__init__()
        vectors = [vector for flat in flats for vector in (flat.values, flat.grad)]
        self._storages = {vector.untyped_storage().data_ptr() for vector in vectors}
        # Each entry has a weight, its contiguous copy, and the copy's initial values.
        self._copies: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in self._RESHAPES and args and self._is_reordered(args[0]):
            copied = args[0].contiguous()
            self._copies.append((args[0].detach(), copied.detach(), copied.detach().clone()))
            args = copied, *args[1:]
        return func(*args, **kwargs or {})

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        while self._copies:
            weight, copied, initial = self._copies.pop(0)
            if not torch.equal(copied, initial):
                weight.copy_(torch.where(copied != initial, copied, weight))

    def _is_reordered(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_contiguous() and tensor.untyped_storage().data_ptr() in self._storages


def _split_into_patches(filters: torch.Tensor, stride: int) -> torch.Tensor:
    """View filters as (input channel, y in patch, x in patch, patch y, patch x, output channel)."""
    split = filters.unflatten(3, (-1, stride)).unflatten(2, (-1, stride))
    return split.permute(1, 3, 5, 2, 4, 0)


def _is_faster_in_torch(batch_size: int, images: np.ndarray) -> bool:
    """Return whether a batch is large and hardly repeats, judging by the first and last image."""
    if batch_size <= _LARGE_BATCH:
        return False
    side = _CONV_SHAPES[0][1]
    squares = sliding_window_view(images[[0, -1]], (side, side), axis=(2, 3))[:, :, ::side, ::side]
    patches = np.moveaxis(squares, 1, 3).reshape(-1, images.shape[1] * side**2)
    return len({patch.tobytes() for patch in patches}) > _MAX_DISTINCT_FRACTION * len(patches)


def _check_allocation(succeeded: bool) -> None:
    if not succeeded:
        raise MemoryError("There is too little memory for the convolutions of this batch.")
