"""Finds the distinct patches in a batch of images, for each layer of SB3's NatureCNN.

Game frames repeat themselves: walls, background and sprites recur within an image and from one
image to the next. A convolution gives equal patches equal outputs, so it need see each once.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

BLOCK = 4
# Size and stride of each convolution. The first, 8x8 pixels every 4, is 2x2 blocks every 1.
_KERNELS = ((2, 1), (4, 2), (3, 1))


@dataclass(frozen=True)
class Patches:
    """Images as a pyramid of tables, in which each row names rows of the table below.

    `blocks` holds squares of pixels, as (channel, y, x). `windows` holds the patches of each
    convolution, as (y, x), and last the images themselves, one row each.
    """

    blocks: np.ndarray
    windows: list[np.ndarray]

    def __getitem__(self, indices: np.ndarray) -> "Patches":
        """Select some images, and keep only the patches that they use."""
        tables = [self.blocks, *self.windows]
        tables[-1] = tables[-1][indices]
        for level in reversed(range(len(self.windows))):
            used = np.zeros(len(tables[level]), bool)
            used[tables[level + 1]] = True
            tables[level], tables[level + 1] = _keep(tables[level], used, tables[level + 1])
        return Patches(tables[0], tables[1:])


def find_patches(images: np.ndarray) -> Patches:
    """Index uint8 images of shape (count, channels, height, width)."""
    count, channels = images.shape[:2]
    height, width = images.shape[2] // BLOCK, images.shape[3] // BLOCK
    # The convolution ignores what is left over at the edges. A word is one line of a block.
    cropped = np.ascontiguousarray(images[:, :, : height * BLOCK, : width * BLOCK])
    words = cropped.reshape(count, -1).view(np.uint32)
    words = words.take(_block_order(channels, height, width), axis=1, mode="wrap")
    blocks, ids = _distinct_rows(words.reshape(-1, channels * BLOCK))
    windows = []
    for size, stride in _KERNELS:
        order = _window_order(height, width, size, stride)
        height, width = order.shape[:2]
        patches = ids.reshape(count, -1).take(order, axis=1, mode="wrap")
        table, ids = _distinct_rows(patches.reshape(-1, size * size))
        windows.append(table)
    return Patches(blocks.view(np.uint8), [*windows, ids.reshape(count, -1)])


def _distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `table` and `ids` with `table[ids] == rows`, and hardly a row in `table` twice."""
    words = rows.view(np.uint64)
    count, width = words.shape
    bits = count.bit_length() + 1
    slots = ((words @ _multipliers(width)) >> np.uint64(64 - bits)).view(np.int64)
    everyone = np.arange(count)
    occupants = np.empty(1 << bits, np.intp)
    occupants[slots] = everyone
    twins = occupants.take(slots)
    # The hash only proposes a twin. A row that differs from it stands for itself.
    unlike = np.flatnonzero(words.take(twins, axis=0) != words) // width
    twins[unlike] = unlike
    return _keep(rows, twins == everyone, twins)


def _keep(table: np.ndarray, kept: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop the rows of `table` that are not `kept`, and renumber the `ids` that point into it."""
    rows = np.flatnonzero(kept)
    numbers = np.empty(len(table), np.int64)
    numbers[rows] = np.arange(len(rows))
    return table.take(rows, axis=0), numbers.take(ids)


@cache
def _multipliers(width: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=width, dtype=np.uint64) | np.uint64(1)


@cache
def _block_order(channels: int, height: int, width: int) -> np.ndarray:
    words = np.arange(channels * height * BLOCK * width).reshape(channels, height, BLOCK, width)
    return words.transpose(1, 3, 0, 2).ravel()


@cache
def _window_order(height: int, width: int, size: int, stride: int) -> np.ndarray:
    cells = np.arange(height * width).reshape(height, width)
    return sliding_window_view(cells, (size, size))[::stride, ::stride].copy()
