"""Checksums that show whether a replay has brought a user's environment back."""

import dis
import functools
import itertools
import zlib
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np

from rlx.envs.state import has_state_dict
from rlx.system.user_code import code_objects, user_classes

_LARGEST_ARRAY_BYTES = 1 << 16
_ITEMS_LOOKED_AT = 32
_DEPTH_LOOKED_AT = 2


def add_to_checksum(value: Any, checksum: int) -> int:
    """Extend a CRC-32 by an observation or a reward."""
    if isinstance(value, dict | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            checksum = add_to_checksum(part, checksum)
        return checksum
    return zlib.crc32(np.asarray(value).tobytes(), checksum)


def attribute_checksums(layers: list[Any]) -> dict[str, int]:
    """By Class.name, a checksum of each plain attribute that users' layers read and do not save."""
    read = set().union(*map(_attributes_read_by, user_classes(layers)))
    return {
        f"{type(layer).__name__}.{name}": zlib.crc32(_outline(value, 0).encode())
        for layer in layers
        if user_classes([layer]) and not has_state_dict(layer)
        for name, value in list(vars(layer).items())
        if name in read
    }


@functools.cache
def _attributes_read_by(cls: type) -> set[str]:
    """The attributes that a class's methods read, other than to raise a count or add to a list."""
    names = set()
    for code in code_objects(cls):
        steps = list(dis.get_instructions(code))
        for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "LOAD_ATTR" and before.opname != "COPY" and after.argval != "append":
                names.add(step.argval)
    return names


def _outline(value: Any, depth: int) -> str:
    if isinstance(value, int | float | str | np.generic | None):
        return ascii(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return str(
            add_to_checksum(value, 0) if value.nbytes <= _LARGEST_ARRAY_BYTES else value.size
        )
    if not isinstance(value, list | tuple | deque | dict | set):
        return ""
    items: Iterable[Any] = value.values() if isinstance(value, dict) else value
    is_opened = depth < _DEPTH_LOOKED_AT and not isinstance(value, set)
    first = itertools.islice(items, _ITEMS_LOOKED_AT if is_opened else 0)
    return f"{len(value)}:{','.join(_outline(each, depth + 1) for each in first)}"
