"""Finds the distinct patches in a batch of images, for each layer of SB3's NatureCNN.

Game frames repeat themselves: walls, background and sprites recur within an image and from one
image to the next. A convolution gives equal patches equal outputs, so it need see each once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

BLOCK = 4
# Size and stride of each convolution. The first, 8x8 pixels every 4, is 2x2 blocks every 1.
_KERNELS = ((2, 1), (4, 2), (3, 1))
# Few slots are touched, so a roomy table costs little, and a collision is paid in every image.
_HASH_BITS = 18

_Numbering = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]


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


class GrowingTable:
    """Rows are only ever appended, so an earlier view of `rows` stays valid."""

    def __init__(self) -> None:
        self.rows = self._room = np.empty(0)

    def append(self, rows: np.ndarray) -> None:
        start, end = len(self.rows), len(self.rows) + len(rows)
        if not start or end > len(self._room):
            self._room = np.empty((3 * end, rows.shape[1]), rows.dtype)
            if start:
                self._room[:start] = self.rows
        self._room[start:end] = rows
        self.rows = self._room[:end]


class _KnownRows(GrowingTable):
    """Numbers rows over many calls; one that it has seen before keeps its number."""

    def __init__(self) -> None:
        super().__init__()
        self._occupants = np.zeros(1 << _HASH_BITS, np.int32)

    def number(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that are new, and the number of every row."""
        slots = _hash(rows, _HASH_BITS)
        ids = self._occupants.take(slots).astype(np.int64)
        is_new = np.full(len(rows), not len(self.rows))
        if len(self.rows):
            is_new[_unlike(rows, self.rows.take(ids, axis=0))] = True
        new = is_new.nonzero()[0]
        table, new_ids = _distinct_rows(rows.take(new, axis=0))
        ids[new] = self._occupants[slots.take(new)] = new_ids + len(self.rows)
        self.append(table)
        return table, ids


class PatchStream:
    """Indexes one batch after another, into tables that they all share."""

    def __init__(self) -> None:
        self.tables = [_KnownRows() for _ in range(1 + len(_KERNELS))]

    def add(self, images: np.ndarray) -> Patches:
        """Return the images and the rows that they add, which may name earlier rows."""
        return _index(images, [table.number for table in self.tables])


def find_patches(images: np.ndarray) -> Patches:
    """Index uint8 images of shape (count, channels, height, width)."""
    return _index(images, [_distinct_rows] * (1 + len(_KERNELS)))


def _index(images: np.ndarray, numberings: Sequence[_Numbering]) -> Patches:
    count, channels = images.shape[:2]
    height, width = images.shape[2] // BLOCK, images.shape[3] // BLOCK
    # The convolution ignores what is left over at the edges. A word is one line of a block.
    cropped = np.ascontiguousarray(images[:, :, : height * BLOCK, : width * BLOCK])
    words = cropped.reshape(count, -1).view(np.uint32)
    words = words.take(_block_order(channels, height, width), axis=1, mode="wrap")
    blocks, ids = numberings[0](words.reshape(-1, channels * BLOCK))
    windows = []
    for (size, stride), number in zip(_KERNELS, numberings[1:], strict=True):
        order = _window_order(height, width, size, stride)
        height, width = order.shape[:2]
        patches = ids.reshape(count, -1).take(order, axis=1, mode="wrap")
        table, ids = number(patches.reshape(-1, size * size))
        windows.append(table)
    return Patches(blocks.view(np.uint8), [*windows, ids.reshape(count, -1)])


def _distinct_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `table` and `ids` with `table[ids] == rows`, and hardly a row in `table` twice."""
    bits = max(len(rows).bit_length() + 1, _HASH_BITS)
    slots, everyone = _hash(rows, bits), np.arange(len(rows))
    occupants = np.empty(1 << bits, np.intp)
    occupants[slots] = everyone
    twins = occupants.take(slots)
    # The hash only proposes a twin. A row that differs from it stands for itself.
    unlike = _unlike(rows, rows.take(twins, axis=0))
    twins[unlike] = unlike
    return _keep(rows, twins == everyone, twins)


def _hash(rows: np.ndarray, bits: int) -> np.ndarray:
    words = rows.view(np.uint64)
    return ((words @ _multipliers(words.shape[1])) >> np.uint64(64 - bits)).view(np.int64)


def _unlike(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the numbers of the rows that differ, some of them more than once."""
    differences = rows.view(np.uint64) != others.view(np.uint64)
    return differences.ravel().nonzero()[0] // differences.shape[1]


def _keep(table: np.ndarray, kept: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Drop the rows of `table` that are not `kept`, and renumber the `ids` that point into it."""
    rows = kept.nonzero()[0]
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
