"""Copying a replay buffer a little at a time, so that each row is written to disk once."""

import copy
import zlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

from rlx.algorithms.buffers.frame_buffer import FrameBuffer

_REBUILT = ("observation_space", "action_space", "device", "env")
# HER rewrites these in old rows, as episodes end and are overwritten.
_EPISODE_BOUNDS = ("ep_start", "ep_length")


class Rows(NamedTuple):
    """For each array of a buffer, its rows up to and including number `last`."""

    last: int
    arrays: dict[str, np.ndarray]


def capacity(buffer: ReplayBuffer) -> int:
    """How many of the latest rows it takes to rebuild the buffer."""
    return max((len(ring) for ring in _rings(buffer).values()), default=0)


def rows_added(buffer: ReplayBuffer, known: int, expected: int) -> int:
    """How many rows a buffer has had in all, given that it once had `known`.

    Each vector step should have added one, which makes `expected`. But users' code may add more,
    and a step at which a callback stops training adds none, so the buffer's position decides.
    """
    if not _rings(buffer):
        return expected
    if isinstance(buffer, FrameBuffer):
        return buffer.added
    size = buffer.buffer_size
    least = max(known, expected - (size > 1), size) if buffer.full else known
    return least + (buffer.pos - least) % size


def checksum(buffer: ReplayBuffer) -> int:
    """A CRC-32 of the stored actions and rewards, which shows whether old rows were rewritten."""
    rings, crc = _rings(buffer), 0
    for name in sorted(rings.keys() & {"actions", "rewards"}):
        crc = zlib.crc32(rings[name][: buffer.size()].tobytes(), crc)
    return crc


def sum_of_observations(buffer: ReplayBuffer) -> int:
    """Does for the other arrays what `checksum` does. A sum is quick enough for gigabytes.

    A FrameBuffer's frames are left out, since users' code never gets at them.
    """
    rings, total = _rings(buffer), 0
    for name in rings.keys() - {"actions", "rewards", "frames", "blanks"}:
        if rings[name].dtype.hasobject:  # HER's infos
            continue
        filled = np.ascontiguousarray(rings[name][: buffer.size()]).reshape(-1).view(np.uint8)
        whole = len(filled) // 8 * 8
        total += int(filled[:whole].view(np.uint64).sum()) + int(filled[whole:].sum())
    return total


def reshape(buffer: ReplayBuffer, shapes: dict[str, tuple[int, ...]]) -> None:
    """Give a buffer the `layout` into which a callback had changed it, and leave it empty."""
    if isinstance(buffer, FrameBuffer):
        buffer.become_replay_buffer()
    for name, ring in _rings(buffer).items():
        if shapes.get(name, ring.shape) != ring.shape:
            attribute, _, key = name.partition("/")
            owner = vars(buffer)[attribute] if key else vars(buffer)
            owner[key or name] = np.zeros(shapes[name], ring.dtype)


def copy_rows(buffer: ReplayBuffer, first: int, last: int) -> Rows:
    """Row k is vector step k. Row `last` is not filled yet, but may hold the next observation."""
    arrays = {
        name: ring[np.arange(max(first, last + 1 - len(ring)), last + 1) % len(ring)]
        for name, ring in _rings(buffer).items()
    }
    return Rows(last, arrays)


def copy_rest(buffer: ReplayBuffer) -> dict[str, Any]:
    """All but the rows. For a buffer that may rewrite old rows, that is everything."""
    in_rings = {name.partition("/")[0] for name in _rings(buffer)}
    kept = {name: value for name, value in vars(buffer).items() if name not in in_rings}
    if type(buffer) is HerReplayBuffer:
        kept |= {name: kept[name][: buffer.size()] for name in _EPISODE_BOUNDS}
    return copy.deepcopy({name: value for name, value in kept.items() if name not in _REBUILT})


def layout(buffer: ReplayBuffer) -> dict[str, tuple[int, ...]]:
    """The shape of each array that is saved row by row."""
    return {name: ring.shape for name, ring in _rings(buffer).items()}


def restore(buffer: ReplayBuffer, rest: dict[str, Any], pieces: Iterable[Rows]) -> None:
    """`pieces` come oldest first, so that later rows overwrite earlier ones as they first did."""
    rest = dict(rest)
    for name in _EPISODE_BOUNDS if type(buffer) is HerReplayBuffer else ():
        filled = rest.pop(name)
        getattr(buffer, name)[: len(filled)] = filled
    vars(buffer).update(rest)
    rings = _rings(buffer)
    for last, arrays in pieces:
        for name, rows in arrays.items():
            rings[name][np.arange(last + 1 - len(rows), last + 1) % len(rings[name])] = rows


def restore_resized(
    buffer: ReplayBuffer, rest: dict[str, Any], pieces: Iterable[Rows], rows: int
) -> None:
    """Fill a buffer of another size with the newest of the `rows` that were added."""
    kept, rings = min(rows, rest["buffer_size"] - 1, buffer.buffer_size), _rings(buffer)
    for last, arrays in pieces:
        for name, block in arrays.items():
            places = np.arange(last + 1 - len(block), last + 1) - (rows - kept)
            wanted = (places >= 0) & (places < kept)
            rings[name][places[wanted]] = block[wanted]
    buffer.pos, buffer.full = kept % buffer.buffer_size, kept == buffer.buffer_size


def _rings(buffer: ReplayBuffer) -> dict[str, np.ndarray]:
    stock = type(buffer) in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer, HerReplayBuffer)
    if not (stock or getattr(buffer, "append_only", False)):
        return {}
    candidates = dict(vars(buffer))
    if isinstance(buffer, DictReplayBuffer):
        for name in ("observations", "next_observations"):
            candidates |= {f"{name}/{key}": part for key, part in candidates[name].items()}
    return {
        name: value
        for name, value in candidates.items()
        if isinstance(value, np.ndarray) and value.ndim >= 2 and name not in _EPISODE_BOUNDS
    }
