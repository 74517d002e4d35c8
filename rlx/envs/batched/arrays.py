"""What a batched simulator returns, as NumPy arrays: its observations, and its `info`."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlx.envs.adaptation import is_text
from rlx.envs.vector.base import Observation, shapes_match
from rlx.envs.wrappers import info_term
from rlx.errors import BrokenEnvironment, InputError

# Where a simulator that resets in the same step leaves the end of an episode.
FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation")
_FINAL_KEYS = (*FINAL_OBSERVATION_KEYS, "final_info")

# SB3 has a dict for each copy. Gymnasium has one dict of arrays, in which the array under "_KEY"
# says which copies have KEY.
Info = Mapping[str, Any] | Sequence[Mapping[str, Any]]


def to_numpy(value: Any) -> np.ndarray:
    """Return an array of NumPy, torch or JAX, on any device, as NumPy's. It may share memory."""
    return np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)


def converter_like(example: Any) -> Callable[[np.ndarray], Any]:
    """Return a function that copies a NumPy array to the library and the device of `example`."""
    while isinstance(example, Mapping | tuple):
        example = next(iter(example.values() if isinstance(example, Mapping) else example))
    if hasattr(example, "detach"):
        return functools.partial(sys.modules["torch"].tensor, device=example.device)
    return example.__array_namespace__().array if hasattr(example, "devices") else np.array


def copy_batch(value: Any, space: Space[Any], rows: int) -> Observation:
    """Copy a batch of observations, since the simulator may write into its own arrays again."""
    if isinstance(space, spaces.Dict):
        return {key: copy_batch(value[key], part, rows) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(copy_batch(value[at], part, rows) for at, part in enumerate(space))
    if is_text(space):
        return np.array(value, dtype=object)
    return copy_array(value, (rows, *(space.shape or ())), space.dtype, "observations")


def copy_array(value: Any, shape: tuple[int, ...], dtype: Any, what: str) -> np.ndarray:
    """Copy an array that has a row for each copy. `what` names it, in the plural."""
    array = np.array(to_numpy(value), dtype=dtype, order="C")
    if array.shape == shape:
        return array
    if not shapes_match(array.shape, shape):
        raise BrokenEnvironment(
            f"The simulator returned {what} of the shape {array.shape}, and its size and spaces "
            f"call for {shape}. Return a row for each copy, and make the spaces agree."
        )
    return array.reshape(shape)


def copy_rows(observations: Sequence[Any], space: Space[Any]) -> Observation:
    """Copy single observations into a batch."""
    if isinstance(space, spaces.Dict):
        return {key: copy_rows([one[key] for one in observations], space[key]) for key in space}
    if isinstance(space, spaces.Tuple):
        parts = zip(zip(*observations, strict=True), space, strict=True)
        return tuple(copy_rows(*part) for part in parts)
    return copy_batch([to_numpy(one) for one in observations], space, len(observations))


def info_rows(
    info: Info, indices: np.ndarray, size: int, keys: Sequence[str] | None = None
) -> list[dict[str, Any]]:
    """Return the `info` of some of the `size` copies, as single environments would have it."""
    if not isinstance(info, Mapping):
        return [dict(info[index]) if info else {} for index in indices.tolist()]
    rows: list[dict[str, Any]] = [{} for _ in indices]
    for key in filter(info.__contains__, info if keys is None else keys):
        if str(key).removeprefix("_") in _FINAL_KEYS or _is_mask(key, info):
            continue
        values, has_key = _values_at(info[key], indices, size), _mask(info, key, size)[indices]
        for row, value, is_present in zip(rows, values, has_key.tolist(), strict=True):
            if is_present:
                row[key] = value
    if "final_info" in info:
        # For a copy that was reset, the rest of `info` is about its next episode.
        ended = np.flatnonzero(_mask(info, "final_info", size)[indices])
        finals = info_rows(_final_info(info), indices[ended], size, keys)
        for position, final in zip(ended.tolist(), finals, strict=True):
            rows[position] = final or rows[position]
    return rows


def info_terms(info: Info, key: str, size: int) -> np.ndarray:
    """Return each copy's number under a key, or 0 if it has none. See `info_term`."""
    if not isinstance(info, Mapping):
        return np.array([info_term(one, key) for one in info]) if info else np.zeros(size)
    outer, _, inner = key.partition(".")
    terms = np.zeros(size)
    if key in info:
        try:
            terms += np.where(_mask(info, key, size), to_numpy(info[key]).ravel(), 0).astype(float)
        except (TypeError, ValueError):
            raise InputError(
                f"env.info_sums: {key} is not a number for each copy: {info[key]!r:.200}. Name an "
                "array of numbers (as outer.inner if it is inside a dict), or use env.info_keys."
            ) from None
    elif isinstance(info.get(outer), Mapping):
        terms = info_terms(info[outer], inner, size) * _mask(info, outer, size)
    if "_final_info" in info:
        ended = _mask(info, "final_info", size)
        terms[ended] = info_terms(_final_info(info), key, size)[ended]
    return terms


def _final_info(info: Mapping[str, Any]) -> Info:
    final = info["final_info"]
    return final if isinstance(final, Mapping) else [one or {} for one in final]


def _is_mask(key: str, info: Mapping[str, Any]) -> bool:
    return str(key).startswith("_") and key[1:] in info


def _mask(info: Mapping[str, Any], key: str, size: int) -> np.ndarray:
    mask = info.get(f"_{key}")
    return np.ones(size, dtype=bool) if mask is None else to_numpy(mask).astype(bool).ravel()


def _values_at(value: Any, indices: np.ndarray, size: int) -> list[Any]:
    """Return some copies' entries. A value that has no row for each copy is the same for all."""
    if isinstance(value, Mapping):
        return info_rows(value, indices, size)
    if isinstance(value, list | tuple) and len(value) == size:
        return [value[index] for index in indices.tolist()]
    if tuple(getattr(value, "shape", ()))[:1] == (size,):
        rows = to_numpy(value)[indices]
        return rows.tolist() if rows.ndim == 1 else list(rows)
    return [value] * len(indices)
