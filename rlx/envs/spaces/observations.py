"""From any observation to one that SB3's policies take: an array, or a flat dict of arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rlx.envs.spaces.nesting import Path, is_text, leaves, name_of, pick
from rlx.errors import InputError

# SB3's convolutions need this many pixels a side.
SMALLEST_IMAGE = 36
_MOST_CHANNELS = 16
# SB3 makes each key an attribute of a torch ModuleDict, which has these already.
_RESERVED_KEYS = frozenset(
    {"keys", "values", "items", "update", "pop", "clear", "type", "to", "cpu", "cuda", "apply"}
    | {"float", "double", "half", "train", "training", "eval", "forward", "compile"}
    | {"parameters", "buffers", "modules", "children", "state_dict", ""}
)


class Leaf(NamedTuple):
    """One array of an adapted observation: its space, and how it is made."""

    space: Space[Any]
    convert: Callable[[Any], Any] | None = None
    note: str = ""


class ObservationAdapter:
    """Converts observations, or stacks of them. `notes` says how, and is empty if it does not.

    Without `images`, those stay as they are, for a network of the user's that expects them so.
    """

    def __init__(self, declared: Space[Any], *, images: bool) -> None:
        self.notes: list[str] = []
        self._is_dict = isinstance(declared, spaces.Dict | spaces.Tuple)
        self.parts: dict[str, tuple[Path, Leaf]] = {}
        if isinstance(declared, spaces.Tuple) or any(len(path) > 1 for path, _ in leaves(declared)):
            self.notes.append("the observation becomes one flat Dict")
        for path, space in leaves(declared):
            name = f"observation {name_of(path)}" if path else "the observation"
            if is_text(space):
                self.notes.append(f"{name} is text, and is dropped")
                continue
            leaf = _adapted(space, name, images, self._is_dict)
            key = name_of(path).replace(".", "_")
            while path and (key in _RESERVED_KEYS or key in self.parts):
                key += "_"
            if len(path) == 1 and key != path[0] and isinstance(declared, spaces.Dict):
                self.notes.append(f"{name} is called {key!r}")
            self.notes += [f"{name} {leaf.note}"] if leaf.note else []
            self.parts[key] = path, leaf
        if not self.parts:
            raise InputError(
                f"The observation space {declared} has no numbers to learn from. "
                "Encode the text as an array, in a Box."
            )
        own = [(key, leaf.space) for key, (_, leaf) in self.parts.items()]
        self.space = declared
        if self.notes:
            self.space = spaces.Dict(own) if self._is_dict else own[0][1]

    def __call__(self, observation: Any) -> Any:
        if not self.notes:
            return observation
        converted = {}
        for key, (path, leaf) in self.parts.items():
            value = pick(observation, path)
            converted[key] = leaf.convert(np.asarray(value)) if leaf.convert else value
        return converted if self._is_dict else converted[""]

    def changes(self, key: str) -> bool:
        """Whether the values under a key of a Dict observation are converted or moved."""
        path, leaf = self.parts.get(key, ((), None))
        return path != (key,) or bool(leaf and leaf.convert)


def is_large_image(space: Space[Any]) -> bool:
    """Whether a space has the shape of an image, of any type, that convolutions can take."""
    shape = space.shape or ()
    if not isinstance(space, spaces.Box) or len(shape) != 3:
        return False
    channels, *sides = sorted(shape)
    return channels <= _MOST_CHANNELS and channels != shape[1] and sides[0] >= SMALLEST_IMAGE


def becomes_bytes(space: Space[Any]) -> bool:
    """Whether a space is a float image with bounds that can be mapped onto 0 to 255."""
    if not (
        isinstance(space, spaces.Box) and is_large_image(space) and space.low.dtype.kind == "f"
    ):
        return False
    return bool(space.low.min() >= -255 and space.low.max() < space.high.min() <= 255) and bool(
        np.ptp(space.high) == 0
    )


def _adapted(space: Space[Any], name: str, images: bool, in_dict: bool) -> Leaf:
    if isinstance(space, spaces.Discrete):
        start = int(space.start)
        counted = Leaf(spaces.Discrete(space.n), lambda value: value - start, "counts from 0")
        return counted if start else Leaf(space)
    if isinstance(space, spaces.MultiDiscrete):
        if space.nvec.ndim == 1 and not space.start.any():
            return Leaf(space)
        flat, starts = spaces.MultiDiscrete(space.nvec.ravel()), space.start
        return Leaf(flat, lambda v: _flat(v - starts, space), "becomes a row that counts from 0")
    if isinstance(space, spaces.MultiBinary):
        return Leaf(space)
    if not isinstance(space, spaces.Box):
        raise InputError(
            f"SB3 cannot observe {name}, {space}, which has no fixed size. Have the environment, "
            "or one of env.wrappers, pad it to a Box."
        )
    if not space.shape:
        row = spaces.Box(space.low[None], space.high[None], dtype=space.low.dtype.type)
        return Leaf(row, lambda value: value[..., None], "becomes a row of one number")
    return (_image(space, in_dict) if images else None) or Leaf(space)


def _image(space: spaces.Box, in_dict: bool) -> Leaf | None:
    shape = space.shape
    if becomes_bytes(space):
        low, high = float(space.low.min()), float(space.high.max())

        def to_bytes(value: np.ndarray) -> np.ndarray:
            return np.rint(np.clip((value - low) * (255 / (high - low)), 0, 255)).astype(np.uint8)

        note = f"is an image from {low:g} to {high:g}, and is rounded to bytes for convolutions"
        return Leaf(spaces.Box(0, 255, shape, np.uint8), to_bytes, note)
    if space.dtype != np.uint8 or space.low.any() or (space.high != 255).any():
        return None
    if len(shape) == 2 and min(shape) >= SMALLEST_IMAGE:
        grey = spaces.Box(0, 255, (1, *shape), np.uint8)
        return Leaf(grey, lambda value: value[..., None, :, :], "is an image, and gets a channel")
    # SB3 would give convolutions to every image in a Dict.
    if in_dict and len(shape) == 3 and sorted(shape)[1] < SMALLEST_IMAGE:
        row = spaces.Box(0, 1, (space.low.size,))
        note = "is too small an image for convolutions, and becomes a row from 0 to 1"
        return Leaf(row, lambda value: _flat(value, space).astype(np.float32) / 255, note)
    return None


def _flat(value: np.ndarray, space: Space[Any]) -> np.ndarray:
    return value.reshape(*value.shape[: value.ndim - len(space.shape or ())], -1)
