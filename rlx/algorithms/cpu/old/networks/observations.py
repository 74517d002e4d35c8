"""Batches of observations, which are an array or a dict of arrays, and their rows of features."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space, spaces

Observations: TypeAlias = Any


def map_arrays(function: Callable[[Any], Any], observations: Observations) -> Observations:
    """Apply a function to the array, or to each of the dict's."""
    if isinstance(observations, dict):
        return {key: function(part) for key, part in observations.items()}
    return function(observations)


def row_encoder(space: Space[Any]) -> Callable[[Observations], np.ndarray]:
    """The function that gives new rows of float32, as SB3's preprocessing and flattening would."""
    if isinstance(space, spaces.Dict):
        parts = [(key, row_encoder(part)) for key, part in space.items()]
        return lambda batch: np.concatenate([encode(batch[key]) for key, encode in parts], axis=1)
    if isinstance(space, spaces.Discrete):
        return _OneHot(np.array([space.n]))
    if isinstance(space, spaces.MultiDiscrete):
        return _OneHot(space.nvec.ravel())
    if len(space.shape or ()) == 1:
        return lambda batch: batch.astype(np.float32)
    return lambda batch: batch.astype(np.float32, order="C").reshape(len(batch), -1)


class _OneHot:
    def __init__(self, sizes: np.ndarray) -> None:
        self._sizes, self._width = sizes.astype(np.uint64), int(sizes.sum())
        self._starts = np.cumsum(sizes, dtype=np.int64) - sizes.astype(np.int64)

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        values = batch.astype(np.int64, order="C").reshape(len(batch), -1)
        # Without its sign, a negative number is too large as well.
        if np.count_nonzero(outside := values.view(np.uint64) >= self._sizes):
            raise ValueError(
                f"The observation {values[outside][0]} lies outside its discrete space. "
                "Mend the environment, or its observation_space."
            )
        rows = np.zeros((len(batch), self._width), np.float32)
        rows[np.arange(len(batch))[:, None], values + self._starts] = 1
        return rows
