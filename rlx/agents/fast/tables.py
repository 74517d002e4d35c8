"""Tables that grow a batch of rows at a time."""

import math
from functools import cache

import numpy as np
import torch

# A first batch of more numbers than this is most likely the only one, and gets no spare room.
_LARGE_BATCH = 500_000
_FEWEST_HASH_BITS = 16
_CROWDED = 0.1
_NOBODY = np.iinfo(np.int32).max


class GrowingTable:
    """Rows are only ever appended. torch allocates them, so that they start on a cache line."""

    def __init__(self, dtype: torch.dtype, *row_shape: int) -> None:
        self._dtype = dtype
        self.rows = self._room = torch.empty(0, *row_shape, dtype=dtype).numpy()

    def extend(self, count: int) -> np.ndarray:
        """Add `count` rows, and return them to be filled in."""
        start, end = len(self.rows), len(self.rows) + count
        if end > len(self._room):
            is_whole = not start and end * math.prod(self.rows.shape[1:]) > _LARGE_BATCH
            room = end if is_whole else 4 * end
            self._room = torch.empty(room, *self.rows.shape[1:], dtype=self._dtype).numpy()
            self._room[:start] = self.rows
        self.rows = self._room[:end]
        return self.rows[start:]


class Numbering:
    """Numbers rows of int32 over many calls. Unequal rows never share a number."""

    def __init__(self) -> None:
        self._count = 0
        self._crowded_out: dict[bytes, int] = {}

    def __call__(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that are new, and the number of every row."""
        count, width = rows.shape
        if not self._count:
            self._bits = max(count.bit_length() + 1, _FEWEST_HASH_BITS)
            self._first_in_slot = np.full(1 << self._bits, _NOBODY, np.int32)
            self._seen, self._numbers = GrowingTable(torch.int32, width), GrowingTable(torch.int32)
        self._seen.extend(count)[:] = rows
        seen = self._seen.rows
        places = np.arange(len(seen) - count, len(seen), dtype=np.int32)
        slots = _hash(rows, self._bits)
        np.minimum.at(self._first_in_slot, slots, places)
        twins = self._first_in_slot.take(slots)
        # The hash only proposes a twin.
        differences = (seen.take(twins, axis=0) != rows).ravel().nonzero()[0]
        if len(differences) < _CROWDED * rows.size:
            for row in dict.fromkeys((differences // width).tolist()):
                twins[row] = self._crowded_out.setdefault(rows[row].tobytes(), places[row])
        else:
            # The table fills up like this only if rows hardly repeat, so a search would not pay.
            unlike = differences // width
            twins[unlike] = places[unlike]
        new = (twins == places).nonzero()[0]
        self._numbers.extend(count)[new] = np.arange(self._count, self._count + len(new))
        self._count += len(new)
        return rows.take(new, axis=0), self._numbers.rows.take(twins)


def _hash(rows: np.ndarray, bits: int) -> np.ndarray:
    words = rows.view(np.uint32 if rows.shape[1] % 2 else np.uint64)
    return ((words @ _multipliers(words.shape[1])) >> np.uint64(64 - bits)).view(np.int64)


@cache
def _multipliers(width: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=width, dtype=np.uint64) | np.uint64(1)
