"""Reading what SB3 pickles, as data: nothing in the file is imported or run.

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
    f"{each.__module__}.{each.__name__}": each
    for each in (set, frozenset, complex, slice, collections.OrderedDict, collections.deque)
}
# NumPy 1 kept these in numpy.core, and NumPy 2 keeps them in numpy._core.
_NUMPY = {
    "dtype": np.dtype,
    "ndarray": np.ndarray,
    "_reconstruct": np.zeros(1).__reduce__()[0],
    "_frombuffer": np.zeros(1).__reduce_ex__(5)[0],
    "scalar": np.float32(0).__reduce__()[0],
}


class Reference(type):
    """A class or a function that a pickle names. Its `__module__` and `__name__` are theirs."""

    @property
    def path(cls) -> str:
        return f"{cls.__module__}.{cls.__name__}"


class Placeholder(metaclass=Reference):
    """An object that a pickle would have made: the arguments of the call, and the state."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Placeholder":
        placeholder = super().__new__(cls)
        placeholder.arguments = arguments
        return placeholder

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Placeholder":
        return Placeholder(*arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _NUMPY:
            return _NUMPY[name]
        if (module, name) == ("_codecs", "encode"):  # how old protocols write bytes
            return lambda text, _: text.encode("latin-1")
        plain = _PLAIN_TYPES.get(f"{module}.{name}")
        return plain or Reference(name, (Placeholder,), {"__module__": module})

    def persistent_load(self, identifier: Any) -> Placeholder:
        """torch keeps the numbers of a tensor outside the pickle."""
        return Placeholder(identifier)


def unpickle(pickled: bytes) -> Any:
    """The data in a pickle."""
    return _with_spaces(_Unpickler(io.BytesIO(pickled)).load())


def is_plain(value: Any) -> bool:
    """Whether a value has been rebuilt whole."""
    if isinstance(value, dict):
        return all(map(is_plain, value.values()))
    if isinstance(value, list | tuple | collections.deque):
        return all(map(is_plain, value))
    return not isinstance(value, Reference | Placeholder)


def read_attributes(model: Path) -> dict[str, Any]:
    """The attributes of the model in a model.zip."""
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
            # Most attributes play no part in acting, so one that cannot be read is no fault yet.
            with contextlib.suppress(Exception):
                attributes[name] = unpickle(base64.b64decode(value[":serialized:"]))
    if not all(
        isinstance(attributes.get(name), spaces.Space)
        for name in ("observation_space", "action_space")
    ):
        raise InputError(f"{model} holds no SB3 model. Name one that SB3's save() wrote.")
    return attributes


def _with_spaces(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_spaces(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_with_spaces, value))
    if isinstance(value, Placeholder) and isinstance(value.state, dict):
        value.state = _with_spaces(value.state)
        if "dtype" in value.state and not value.state.keys().isdisjoint(["shape", "_shape"]):
            return value if (space := _space(value.state)) is None else space
    return value


def _space(state: dict[str, Any]) -> Any:
    """A space from its attributes, which gym, Gymnasium and users' subclasses all have."""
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
