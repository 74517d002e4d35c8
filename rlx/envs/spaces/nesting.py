"""Dict and Tuple spaces as lists of their leaves."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

Path = tuple[Any, ...]  # the keys and positions that lead to a leaf


def leaves(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    """Each space inside that is neither a Dict nor a Tuple, in order."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def pick(value: Any, path: Path) -> Any:
    """The part of a nested value that a path leads to."""
    for key in path:
        value = value[key]
    return value


def nested(space: Space[Any], leaf_value: Callable[[Space[Any]], Any]) -> Any:
    """A value with the nesting of a space. `leaf_value` is called for each leaf, in order."""
    if isinstance(space, spaces.Dict):
        return {key: nested(part, leaf_value) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nested(part, leaf_value) for part in space)
    return leaf_value(space)


def name_of(path: Path) -> str:
    """A leaf's name in messages and in an adapted Dict."""
    return "/".join(map(str, path))


def is_text(space: Space[Any]) -> bool:
    """Whether a space holds strings, as Text and MiniGrid's missions do."""
    return space.dtype is not None and space.dtype.kind == "U"


def gymnasiums_own(space: Space[Any]) -> Space[Any]:
    """An equal space of Gymnasium's classes alone, which unpickles without the user's modules."""
    space_: Any = space
    match space:
        case spaces.Dict():
            return spaces.Dict([(key, gymnasiums_own(part)) for key, part in space.items()])
        case spaces.Tuple():
            return spaces.Tuple(map(gymnasiums_own, space))
        case spaces.Box():
            return spaces.Box(space.low, space.high, space.shape, space_.dtype)
        case spaces.Discrete():
            own = spaces.Discrete(space.n, start=space.start)
            own.dtype = np.dtype(space_.dtype)  # its constructor takes one only since 1.2.2
            return own
        case spaces.MultiDiscrete():
            return spaces.MultiDiscrete(space.nvec, space_.dtype, start=space.start)
        case spaces.MultiBinary():
            return spaces.MultiBinary(space.n)
    return spaces.Text(1) if is_text(space) else space
