"""Read what SB3 pickles as plain data, without importing or running anything that the file names.

A model.zip may come from another Python, from SB3 1.x or from a stranger. Its numbers, arrays and
spaces are rebuilt. Every other class or function becomes a `Reference`, and every other object a
`Placeholder`, from which the caller takes what it needs.
"""

import base64
import collections
import contextlib
import io
import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from rlx.errors import InputError

_PLAIN_TYPES = {
    f"{cls.__module__}.{cls.__name__}": cls
    for cls in (set, frozenset, complex, slice, collections.OrderedDict, collections.deque)
}
# What pickled arrays call, by name alone: NumPy 1 kept these in numpy.core, NumPy 2 in numpy._core.
_NUMPY_CONSTRUCTORS = {
    "dtype": np.dtype,
    "ndarray": np.ndarray,
    "_reconstruct": np.zeros(1).__reduce__()[0],
    "_frombuffer": np.zeros(1).__reduce_ex__(5)[0],
    "scalar": np.float32(0).__reduce__()[0],
}


class Reference(type):
    """Stands for a class or a function that a pickle names, and has its module and name."""

    @property
    def path(cls) -> str:
        return f"{cls.__module__}.{cls.__name__}"


class Placeholder(metaclass=Reference):
    """Stands for an object that a pickle would have built, and keeps its arguments and state."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: object, **_: object) -> "Placeholder":
        placeholder = super().__new__(cls)
        placeholder.arguments = arguments
        return placeholder

    def __setstate__(self, state: object) -> None:
        self.state = state

    # A pickle may also call the object, or fill it as a dict or a list.
    def __call__(self, *arguments: object) -> "Placeholder":
        return Placeholder(*arguments)

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def extend(self, items: object) -> None:
        pass


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module.partition(".")[0] == "numpy" and name in _NUMPY_CONSTRUCTORS:
            return _NUMPY_CONSTRUCTORS[name]
        if (module, name) == ("_codecs", "encode"):  # how old protocols write bytes
            return lambda text, _: text.encode("latin-1")
        plain_type = _PLAIN_TYPES.get(f"{module}.{name}")
        return plain_type or Reference(name, (Placeholder,), {"__module__": module})

    def persistent_load(self, identifier: object) -> Placeholder:
        """Stand in for the numbers of a tensor, which torch keeps outside the pickle."""
        return Placeholder(identifier)


def unpickle(pickled: bytes) -> Any:
    """Return the data in a pickle, with placeholders for its code."""
    return _rebuild_spaces(_DataUnpickler(io.BytesIO(pickled)).load())


def is_plain(value: object) -> bool:
    """Return whether an unpickled value is whole, with no placeholder or reference in it."""
    if isinstance(value, dict):
        return all(map(is_plain, value.values()))
    if isinstance(value, list | tuple | collections.deque):
        return all(map(is_plain, value))
    return not isinstance(value, Reference | Placeholder)


def read_attributes(model: Path) -> dict[str, Any]:
    """Return the attributes of the model in a model.zip."""
    if not zipfile.is_zipfile(model):
        raise InputError(f"{model} is no zip archive. Name one that SB3's save() wrote.")
    try:
        with zipfile.ZipFile(model) as archive:
            attributes = dict(json.loads(archive.read("data")))
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError):
        attributes = {}
    for name, value in attributes.items():
        if isinstance(value, dict) and ":serialized:" in value:
            attributes[name] = Placeholder()
            # Most attributes play no part in acting, so an unreadable one is not yet an error.
            with contextlib.suppress(Exception):
                attributes[name] = unpickle(base64.b64decode(value[":serialized:"]))
    if not all(
        isinstance(attributes.get(name), spaces.Space)
        for name in ("observation_space", "action_space")
    ):
        raise InputError(f"{model} holds no SB3 model. Name one that SB3's save() wrote.")
    return attributes


def _rebuild_spaces(value: Any) -> Any:
    """Replace each placeholder for a space, at any depth, with the Gymnasium space."""
    if isinstance(value, dict):
        return {key: _rebuild_spaces(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_rebuild_spaces, value))
    if isinstance(value, Placeholder) and isinstance(value.state, dict):
        value.state = _rebuild_spaces(value.state)
        if (space := _space_from(value.state)) is not None:
            return space
    return value


def _space_from(state: dict[str, Any]) -> spaces.Space | None:
    """Recognise a space by its attributes, which gym, Gymnasium and users' subclasses share."""
    if "dtype" not in state or not ("shape" in state or "_shape" in state):
        return None
    shape, dtype = state.get("_shape", state.get("shape")), state["dtype"]
    match state:
        case {"low": low, "high": high}:
            return spaces.Box(low, high, shape, dtype)
        case {"nvec": nvec}:
            return spaces.MultiDiscrete(nvec, dtype, start=state.get("start"))
        case {"n": n} if shape:
            return spaces.MultiBinary(n)
        case {"n": n}:
            space = spaces.Discrete(n, start=state.get("start", 0))
            space.dtype = np.dtype(dtype)
            return space
        case {"spaces": dict(parts)}:
            return spaces.Dict(list(parts.items()))
        case {"spaces": parts}:
            return spaces.Tuple(parts)
        case {"max_length": length}:
            return spaces.Text(length)
    return None
