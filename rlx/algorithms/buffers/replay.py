"""Saving and restoring a replay buffer in pieces, so that each row is written to disk once.

A buffer keeps its transitions in ring arrays, with a row for each step of all environments. Step k
is in row k modulo the array's length. A checkpoint copies the rows that are new (`copy_rows`), and
all the buffer's other attributes (`copy_rest`).
"""

import copy
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from rlx.algorithms.buffers.frame_buffer import FrameBuffer

# A resume builds the buffer again, which sets these.
_NOT_SAVED = ("observation_space", "action_space", "device", "env")
# HER rewrites these in old rows, as episodes end and are overwritten.
_EPISODE_BOUNDS = ("ep_start", "ep_length")


class Rows(NamedTuple):
    """Consecutive rows of each ring array, up to and including step `last`.

    Checkpoints pickle this class, so its module and name are part of the format.
    """

    last: int
    arrays: dict[str, np.ndarray]


def capacity(buffer: ReplayBuffer) -> int:
    """Return how many of the latest rows it takes to rebuild the buffer."""
    return max((len(ring) for ring in _rings(buffer).values()), default=0)


def layout(buffer: ReplayBuffer) -> dict[str, tuple[int, ...]]:
    """Return the shape of each ring array."""
    return {name: ring.shape for name, ring in _rings(buffer).items()}


def rows_added(buffer: ReplayBuffer, known: int, expected: int) -> int:
    """Return how many rows were ever added to a buffer, given that it was `known` earlier.

    `expected` assumes one row for each step. But users' code may add more, and a step at which a
    callback stops training adds none. So the buffer's position decides.
    """
    if not _rings(buffer):
        return expected
    if isinstance(buffer, FrameBuffer) and buffer.stores_frames:
        return buffer.added
    size = buffer.buffer_size
    at_least = known
    if buffer.full:
        at_least = max(known, size, expected - 1 if size > 1 else expected)
    return at_least + (buffer.pos - at_least) % size


def checksum(buffer: ReplayBuffer) -> int:
    """Return a CRC-32 of the actions and rewards, which shows whether old rows were rewritten."""
    rings, crc = _rings(buffer), 0
    for name in sorted(rings.keys() & {"actions", "rewards"}):
        crc = zlib.crc32(rings[name][: buffer.size()].tobytes(), crc)
    return crc


def sum_of_observations(buffer: ReplayBuffer) -> int:
    """Return a checksum of the arrays that `checksum` leaves out. A sum is fast on gigabytes.

    A FrameBuffer's frames are left out here too, since users' code never sees them.
    """
    rings, total = _rings(buffer), 0
    for name in rings.keys() - {"actions", "rewards", "frames", "blanks"}:
        if rings[name].dtype.hasobject:  # HER's infos
            continue
        data = np.ascontiguousarray(rings[name][: buffer.size()]).reshape(-1).view(np.uint8)
        end_of_words = len(data) // 8 * 8
        total += int(data[:end_of_words].view(np.uint64).sum()) + int(data[end_of_words:].sum())
    return total


def copy_rows(buffer: ReplayBuffer, first: int, last: int) -> Rows:
    """Copy the rows of steps `first` to `last`, both included.

    Step `last` has not been added yet, but its row may already hold a next observation.
    """
    arrays = {
        name: ring[np.arange(max(first, last + 1 - len(ring)), last + 1) % len(ring)]
        for name, ring in _rings(buffer).items()
    }
    return Rows(last, arrays)


def copy_rest(buffer: ReplayBuffer) -> dict[str, Any]:
    """Copy the attributes other than the ring arrays. A user's own buffer is copied whole."""
    skipped = {*_NOT_SAVED, *(name.partition("/")[0] for name in _rings(buffer))}
    rest = {name: value for name, value in vars(buffer).items() if name not in skipped}
    if type(buffer) is HerReplayBuffer:
        rest |= {name: rest[name][: buffer.size()] for name in _EPISODE_BOUNDS}
    return copy.deepcopy(rest)


def reshape(buffer: ReplayBuffer, shapes: dict[str, tuple[int, ...]]) -> None:
    """Give an empty buffer the `layout` to which a callback had changed it."""
    if isinstance(buffer, FrameBuffer) and buffer.stores_frames:
        buffer.store_whole_observations()
    for name, ring in _rings(buffer).items():
        if shapes.get(name, ring.shape) != ring.shape:
            attribute, _, key = name.partition("/")
            owner = vars(buffer)[attribute] if key else vars(buffer)
            owner[key or name] = np.zeros(shapes[name], ring.dtype)


def restore(buffer: ReplayBuffer, rest: dict[str, Any], pieces: Iterable[Rows]) -> None:
    """Load what `copy_rest` and `copy_rows` returned. The pieces must come oldest first."""
    rest = dict(rest)
    if type(buffer) is HerReplayBuffer:
        for name in _EPISODE_BOUNDS:
            saved = rest.pop(name)
            getattr(buffer, name)[: len(saved)] = saved
    vars(buffer).update(rest)
    rings = _rings(buffer)
    for last, arrays in pieces:
        for name, rows in arrays.items():
            rings[name][np.arange(last + 1 - len(rows), last + 1) % len(rings[name])] = rows


def restore_resized(
    buffer: ReplayBuffer, rest: dict[str, Any], pieces: Iterable[Rows], n_added: int
) -> None:
    """Fill a buffer of another size with the newest of the `n_added` rows that were added."""
    n_kept, rings = min(n_added, rest["buffer_size"] - 1, buffer.buffer_size), _rings(buffer)
    for last, arrays in pieces:
        for name, rows in arrays.items():
            positions = np.arange(last + 1 - len(rows), last + 1) - (n_added - n_kept)
            is_kept = (positions >= 0) & (positions < n_kept)
            rings[name][positions[is_kept]] = rows[is_kept]
    buffer.pos, buffer.full = n_kept % buffer.buffer_size, n_kept == buffer.buffer_size


def _rings(buffer: ReplayBuffer) -> dict[str, np.ndarray]:
    """Return the ring arrays by name, or none for a class that might rewrite old rows."""
    is_stock = type(buffer) in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, HerReplayBuffer)
    if not (is_stock or getattr(buffer, "append_only", False)):
        return {}
    candidates = dict(vars(buffer))
    if isinstance(buffer, DictReplayBuffer):
        for name in ("observations", "next_observations"):
            candidates |= {f"{name}/{key}": array for key, array in candidates[name].items()}
    return {
        name: value
        for name, value in candidates.items()
        if isinstance(value, np.ndarray) and value.ndim >= 2 and name not in _EPISODE_BOUNDS
    }
