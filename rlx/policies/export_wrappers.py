"""The wrappers that an exported file can hold: lookup tables, and a scale and shift of each number.

A wrapper is NumPy code, which no format can follow. So its constants are measured by calling it.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.wrappers import NormalizeObservation
from numpy.typing import DTypeLike
from torch import Tensor

from rlx.envs.wrapper_functions import Conversion

_SAMPLES = 50  # on which a wrapper and its measured version must agree
_FAR = 1e3  # where a space is unbounded, a wrapper's function is measured this far from zero


@dataclass(frozen=True)
class Lookup:
    """A function of one discrete value, with a row of results for each value from `start` on."""

    start: int
    rows: np.ndarray

    def __call__(self, value: Tensor) -> Tensor:
        return torch.as_tensor(self.rows)[value.long() - self.start]


@dataclass(frozen=True)
class Affine:
    """A scale and a shift of each number. If it `clips`, the result stays within `target`."""

    scale: np.ndarray
    shift: np.ndarray
    clips: bool
    target: spaces.Box

    def __call__(self, value: Tensor) -> Tensor:
        flat = value.double().flatten(1) * torch.as_tensor(self.scale) + torch.as_tensor(self.shift)
        if self.clips:
            bounds = self.target.low, self.target.high
            flat = clip(flat, *(torch.as_tensor(bound.astype(float).ravel()) for bound in bounds))
        return cast(flat.reshape(-1, *self.target.shape), self.target)


def can_export(conversion: Conversion) -> bool:
    """Return whether a wrapper's function has a measured version that gives the same results."""
    try:
        measured, source = measure(conversion), copy.deepcopy(conversion.source)
        source.seed(0)
        values = [source.sample() for _ in range(_SAMPLES)]
        expected = np.array([conversion.function(value) for value in values], np.float64)
        actual = measured(torch.as_tensor(np.array(values, float))).double().numpy()
    except Exception:  # the function is the user's, and may refuse the values that measure it
        return False
    if actual.shape != expected.shape:
        return False
    return np.allclose(actual, expected, rtol=1e-5, atol=1e-5 * np.ptp(expected))


def measure(conversion: Conversion) -> Lookup | Affine:
    """Return a wrapper's function as constants. `can_export` says whether they are right."""
    wrapper, function, source, target = conversion
    if not isinstance(target, spaces.Box | spaces.Discrete | spaces.MultiDiscrete):
        raise TypeError(f"{target} is not a single array")
    if isinstance(source, spaces.Discrete):
        start = int(source.start)
        rows = [function(start + index) for index in range(source.n)]
        return Lookup(start, np.array(rows, traced_dtype(target.dtype)))
    if not (isinstance(source, spaces.Box) and isinstance(target, spaces.Box)):
        raise TypeError(f"{source} can be neither looked up nor scaled")
    if isinstance(wrapper, NormalizeObservation):
        scale = 1 / np.sqrt(wrapper.obs_rms.var.astype(float) + wrapper.epsilon).ravel()
        shift = -wrapper.obs_rms.mean.ravel() * scale
    else:
        scale, shift = _measure_scale_and_shift(function, source, target)
    # Many wrappers declare bounds that they do not keep to, so see whether this one clips.
    far = np.full(source.shape, _FAR**2)
    clips = all(target.contains(np.asarray(function(x), target.dtype)) for x in (-far, far))
    return Affine(scale, shift, clips, target)


def _measure_scale_and_shift(
    function: Callable[[np.ndarray], np.ndarray], source: spaces.Box, target: spaces.Box
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a line through two points that are as far apart as they can be without being clipped."""
    low, high = source.low.astype(float), source.high.astype(float)
    is_bounded = np.maximum(-low, high) < _FAR**3
    low, high = np.where(is_bounded, low, -_FAR), np.where(is_bounded, high, _FAR)
    for reach in 0.25, 1e-2, 1e-4:
        xs = [(low + high) / 2 + side * reach * (high - low) for side in (-1, 1)]
        ys = [np.asarray(function(x), float).ravel() for x in xs]
        if all(((target.low.ravel() < y) & (y < target.high.ravel())).all() for y in ys):
            break
    scale = (ys[1] - ys[0]) / np.maximum(xs[1] - xs[0], 1e-30).ravel()
    return scale, ys[0] - scale * xs[0].ravel()


def clip(value: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Clip each number to bounds of its own."""
    return torch.minimum(torch.maximum(value, low), high)  # ONNX's Clip takes only scalar bounds


def cast(value: Tensor, space: Space) -> Tensor:
    """Convert a tensor to the type of a space."""
    return value.to(torch.as_tensor(np.zeros(0, traced_dtype(space.dtype))).dtype)


def traced_dtype(dtype: DTypeLike | None) -> np.dtype:
    """Return the type that stands for `dtype` in a trace, where uint8 is the one unsigned type."""
    return np.dtype(np.int64 if dtype in (np.uint16, np.uint32, np.uint64) else dtype)
