"""SB3's NatureCNN, computed by `c/convolution/network.c` over its images' distinct patches."""

import ctypes
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn
from torch.overrides import TorchFunctionMode

from rlx.algorithms.cpu.old.networks import kernels
from rlx.algorithms.cpu.old.networks.flat import FlatParameters

# The kernel size, stride and channels that the C code takes for granted.
_LAYERS = [(8, 4, 32), (4, 2, 64), (3, 1, 64)]
# Beyond both of these torch is quicker. The share is about 0.2 on Atari and 0.9 on Doom.
_LARGE_BATCH = 64
_DISTINCT_SHARE = 0.7


def arrange_weights(policy: nn.Module) -> None:
    """Order the axes of each NatureCNN's weights in memory, before they are flattened."""
    for module in policy.modules():
        if isinstance(module, NatureCNN):
            # For torch's own convolutions, which take the images that do not repeat.
            module.cnn.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            # The weights of an input that is zero can then be left unread.
            linear = module.linear[0]
            assert isinstance(linear, nn.Linear)
            linear.weight.data = linear.weight.data.T.contiguous().T


class UsualLayout(TorchFunctionMode):
    """Lets users' code flatten the weights that `arrange_weights` has reordered, in its block.

    torch would refuse a `view` of them, and `flatten` would give a copy, whose edits are lost. So
    each gets a contiguous copy, and what has been written into that is copied back at the end.
    """

    _RESHAPING = ("view", "view_as", "reshape", "reshape_as", "flatten", "ravel")

    def __init__(self, flats: list[FlatParameters]) -> None:
        super().__init__()
        vectors = [vector for flat in flats for vector in (flat.values, flat.gradient)]
        self._memory = {each.untyped_storage().data_ptr() for each in vectors}
        self._copies: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in self._RESHAPING and args and self._is_ours(args[0]):
            copied = args[0].contiguous()
            self._copies.append((args[0].detach(), copied.detach(), copied.detach().clone()))
            args = copied, *args[1:]
        return func(*args, **kwargs or {})

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        while self._copies:
            original, copied, before = self._copies.pop(0)
            if not torch.equal(copied, before):
                original.copy_(torch.where(copied != before, copied, original))

    def _is_ours(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_contiguous() and tensor.untyped_storage().data_ptr() in self._memory


class _Weights:
    """The weights in a flat vector, or their gradients, as the C code wants them."""

    def __init__(self, module: NatureCNN, flat: FlatParameters, vector: torch.Tensor) -> None:
        # Pairs of a convolution's filters and their copy as a matrix.
        self.copies: list[tuple[np.ndarray, np.ndarray]] = []
        self.addresses = (ctypes.c_void_p * 8)(*self._addresses(module, flat, vector))

    def _addresses(
        self, module: NatureCNN, flat: FlatParameters, vector: torch.Tensor
    ) -> Iterator[int]:
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                filters = _by_patch(flat.view(vector, layer.weight), layer.stride[0])
                filters = filters if layer is module.cnn[0] else filters.movedim(0, 2)
                matrix = torch.empty(filters.shape)
                self.copies.append((filters.numpy(), matrix.numpy()))
            elif isinstance(layer, nn.Linear):
                matrix = flat.view(vector, layer.weight).T
            else:
                continue
            assert matrix.is_contiguous() and layer.bias is not None
            yield from (matrix.data_ptr(), flat.view(vector, layer.bias).data_ptr())


def _by_patch(filters: torch.Tensor, stride: int) -> torch.Tensor:
    """View filters as a patch's (channel, y, x), then its shares' (part y, part x, channel)."""
    split = filters.unflatten(3, (-1, stride)).unflatten(2, (-1, stride))
    return split.permute(1, 3, 5, 2, 4, 0)


class Convolutions:
    """The extractor that stands in for a NatureCNN."""

    has_weights, has_modes = True, False

    def __init__(self, module: NatureCNN, flat: FlatParameters) -> None:
        layers = [layer for layer in module.cnn if isinstance(layer, nn.Conv2d)]
        assert [
            (each.kernel_size[0], each.stride[0], each.out_channels) for each in layers
        ] == _LAYERS
        self._module, self._flat = module, flat
        self._weights = _Weights(module, flat, flat.values)
        self._gradients = _Weights(module, flat, flat.gradient)
        first, *_, last = (flat.view(flat.values, each) for each in module.cnn.parameters())
        start, end = first.storage_offset(), last.storage_offset() + last.numel()
        self._filters = flat.values.numpy()[start:end]
        assert module._observation_space.shape is not None
        self._image, self._features = module._observation_space.shape, module.features_dim

    def stream(self) -> "_Stream":
        for filters, matrix in self._weights.copies:
            matrix[:] = filters
        return _Stream(self._weights, self._image, self._features)

    def filter_bytes(self) -> bytes:
        """A copy of the weights on which a stream's memory depends: those of the convolutions."""
        return self._filters.tobytes()

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return self.trace(observations)[0]

    def trace(self, observations: np.ndarray) -> tuple[np.ndarray, "_Stream | torch.Tensor"]:
        if _suits_torch(len(observations), observations):
            images = torch.from_numpy(observations).contiguous(memory_format=torch.channels_last)
            features = self._module(images / 255.0)
            return features.detach().numpy(), features
        stream = self.stream()
        return stream(observations), stream

    def backward(self, trace: "_Stream | torch.Tensor", gradient: np.ndarray) -> None:
        if isinstance(trace, _Stream):
            trace.backward(gradient, self._gradients)
            for filters, matrix in self._gradients.copies:
                filters[:] = matrix
        else:
            parameters = list(self._module.parameters())
            found = torch.autograd.grad(trace, parameters, torch.from_numpy(gradient))
            for parameter, values in zip(parameters, found, strict=True):
                self._flat.view(self._flat.gradient, parameter).copy_(values)


def _suits_torch(count: int, samples: np.ndarray) -> bool:
    """Whether `count` images like these repeat too little to be worth the tables."""
    if count <= _LARGE_BATCH:
        return False
    side = _LAYERS[0][1]
    squares = sliding_window_view(samples[[0, -1]], (side, side), axis=(2, 3))[:, :, ::side, ::side]
    patches = np.moveaxis(squares, 1, 3).reshape(-1, samples.shape[1] * side**2)
    return len({patch.tobytes() for patch in patches}) > _DISTINCT_SHARE * len(patches)


class _Stream:
    """Multiplies only the patches that no earlier batch had."""

    def __init__(self, weights: _Weights, image: tuple[int, ...], features: int) -> None:
        self._library = kernels.library()
        self._weights, self._image, self._width = weights, image, features
        self._features: list[np.ndarray] = []
        self._handle = self._library.open_stream(weights.addresses, *image, features)
        _require_memory(self._handle)
        weakref.finalize(self, self._library.close_stream, self._handle)

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        images = np.ascontiguousarray(observations, np.uint8)
        if images.shape[1:] != self._image:
            raise ValueError(f"Expected images of shape {self._image}, not {images.shape[1:]}.")
        features = np.empty((len(images), self._width), np.float32)
        arguments = self._handle, images.ctypes.data, len(images), features
        _require_memory(self._library.convolve_forward(*arguments))
        self._features.append(features)
        self._latest = images
        return features

    def trace(self) -> tuple[np.ndarray, "_Stream"] | None:
        features = np.concatenate(self._features)
        return None if _suits_torch(len(features), self._latest) else (features, self)

    def backward(self, gradient: np.ndarray, result: _Weights) -> None:
        """Take the gradient of the features of the stream's first images."""
        gradient = np.ascontiguousarray(gradient, np.float32)
        assert 0 < len(gradient) <= sum(map(len, self._features))
        assert gradient.shape[1:] == (self._width,)
        arguments = self._handle, gradient, len(gradient), result.addresses
        _require_memory(self._library.convolve_backward(*arguments))


def _require_memory(result: object) -> None:
    if not result:
        raise MemoryError("There is too little memory for the convolutions of this batch.")
