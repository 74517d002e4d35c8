"""Finds the distinct patches in a batch of images, for each layer of SB3's NatureCNN.

Game frames repeat themselves: walls, background and sprites recur within an image and from one
image to the next. A convolution treats equal patches alike, so it need see each once.

A layer's input is cut into square patches as wide as its stride, so that they do not overlap.
Each of its outputs then depends on a few neighbouring patches.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rlx.agents.fast.tables import Numbering


class Shape(NamedTuple):
    stride: int
    reach: int  # the width of a kernel, in patches


SHAPES = (Shape(4, 2), Shape(2, 2), Shape(1, 3))


@dataclass(frozen=True)
class Patches:
    """Images as a pyramid of tables.

    `pixels` holds the first layer's patches, as (channel, y, x). `windows` holds those of the
    other layers, and last the images themselves: each as the rows of the table below that it is
    computed from, (y, x).
    """

    pixels: np.ndarray
    windows: list[np.ndarray]

    def __getitem__(self, indices: np.ndarray) -> "Patches":
        """Select some images, and keep only the patches that they use."""
        tables = [self.pixels, *self.windows]
        tables[-1] = tables[-1][indices]
        for level in reversed(range(len(self.windows))):
            used = np.zeros(len(tables[level]), bool)
            used[tables[level + 1]] = True
            tables[level] = tables[level].compress(used, axis=0)
            tables[level + 1] = (used.cumsum(dtype=np.int32) - 1).take(tables[level + 1])
        return Patches(tables[0], tables[1:])


class PatchStream:
    """Indexes one batch after another, into tables that they all share."""

    def __init__(self) -> None:
        self._numberings = [Numbering() for _ in SHAPES]

    def add(self, images: np.ndarray) -> Patches:
        """Index uint8 images of shape (count, channels, height, width).

        Returns the images and the patches that they add, which may name earlier ones.
        """
        pixels, ids = self._number_pixels(images)
        windows = []
        for below, above, number in zip(SHAPES, SHAPES[1:], self._numberings[1:], strict=False):
            size = below.reach + above.stride - 1
            order = window_order(*ids.shape[1:], size, above.stride)
            rows = ids.reshape(len(ids), -1).take(order, axis=1, mode="wrap")
            new, ids = number(rows.reshape(-1, size * size))
            windows.append(new.reshape(-1, size, size))
            ids = ids.reshape(rows.shape[:3])
        return Patches(pixels, [*windows, ids])

    def _number_pixels(self, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        side = SHAPES[0].stride
        count, channels = images.shape[:2]
        height, width = images.shape[2] // side, images.shape[3] // side
        # The convolution ignores what is left over at the edges. A word is one line of a patch.
        cropped = np.ascontiguousarray(images[:, :, : height * side, : width * side])
        words = cropped.reshape(count, -1).view(np.int32)
        words = words.take(_word_order(channels, height, side, width), axis=1, mode="wrap")
        new, ids = self._numberings[0](words.reshape(-1, channels * side))
        return new.view(np.uint8), ids.reshape(count, height, width)


@cache
def window_order(height: int, width: int, size: int, stride: int) -> np.ndarray:
    """The places in a grid that each window covers, as (window y, window x, y, x)."""
    places = np.arange(height * width).reshape(height, width)
    return sliding_window_view(places, (size, size))[::stride, ::stride].copy()


@cache
def _word_order(channels: int, height: int, side: int, width: int) -> np.ndarray:
    """The words of an image that make up each patch."""
    words = np.arange(channels * height * side * width).reshape(channels, height, side, width)
    return words.transpose(1, 3, 0, 2).reshape(height * width, -1)
