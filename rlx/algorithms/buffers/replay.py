"""Copying a replay buffer a little at a time, so that each row is written to disk once."""

import copy
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer

_REBUILT = ("observation_space", "action_space", "device", "env")


class Rows(NamedTuple):
    """For each array of a buffer, its rows up to and including number `last`."""

    last: int
    arrays: dict[str, np.ndarray]


def capacity(buffer: ReplayBuffer) -> int:
    """How many of the latest rows it takes to rebuild the buffer."""
    return max((len(ring) for ring in _rings(buffer).values()), default=0)


def copy_rows(buffer: ReplayBuffer, first: int, last: int) -> Rows:
    """Row k is vector step k. Row `last` is not filled yet, but may hold the next observation."""
    arrays = {
        name: ring[np.arange(max(first, last + 1 - len(ring)), last + 1) % len(ring)]
        for name, ring in _rings(buffer).items()
    }
    return Rows(last, arrays)


def copy_rest(buffer: ReplayBuffer) -> dict[str, Any]:
    """All but the rows. For a buffer that rewrites old rows, as HER does, that is everything."""
    in_rings = {name.partition("/")[0] for name in _rings(buffer)}
    kept = {name: value for name, value in vars(buffer).items() if name not in in_rings}
    return copy.deepcopy({name: value for name, value in kept.items() if name not in _REBUILT})


def layout(buffer: ReplayBuffer) -> dict[str, tuple[int, ...]]:
    """The shape of each array that is saved row by row."""
    return {name: ring.shape for name, ring in _rings(buffer).items()}


def restore(buffer: ReplayBuffer, rest: dict[str, Any], pieces: Iterable[Rows]) -> None:
    """`pieces` come oldest first, so that later rows overwrite earlier ones as they first did."""
    vars(buffer).update(rest)
    rings = _rings(buffer)
    for last, arrays in pieces:
        for name, rows in arrays.items():
            rings[name][np.arange(last + 1 - len(rows), last + 1) % len(rings[name])] = rows


def _rings(buffer: ReplayBuffer) -> dict[str, np.ndarray]:
    stock = type(buffer) in (ReplayBuffer, DictReplayBuffer, NStepReplayBuffer)
    if not (stock or getattr(buffer, "append_only", False)):
        return {}
    candidates = dict(vars(buffer))
    if isinstance(buffer, DictReplayBuffer):
        for name in ("observations", "next_observations"):
            candidates |= {f"{name}/{key}": part for key, part in candidates[name].items()}
    return {
        name: value
        for name, value in candidates.items()
        if isinstance(value, np.ndarray) and value.ndim >= 2
    }
