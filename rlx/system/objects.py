"""Python objects that are the values of keys, such as a DataFrame or a notebook's function.

A config holds plain values, so it holds a *handle* in place of such an object:

    python_3f2a9c01d4e7.DataFrame

The digits are a digest of the object's contents, so runs with equal objects have equal configs. A
handle has the form of an import path, and is valid wherever a key takes one.

A process gets the pickle behind a handle from the call that was given the object, from its parent
process, or from the objects/ folder of a run or a sweep that it has opened.
"""

import contextlib
import copy
import io
import os
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlx.errors import InputError
from rlx.system.files import atomic_write
from rlx.system.redaction import watch_variable

HANDLE = re.compile(r"python_([0-9a-f]{12})\.(\w+)", re.ASCII)
# How `pickle_without_secrets` writes a secret.
_VARIABLE = re.compile(r"\$\{\w+\.env:(\w+)[^}]*\}")

_pickles: dict[str, bytes] = {}
_folders: dict[Path, None] = {}  # an ordered set, with the most recently opened last
# Unpickling a notebook's class in the process that defined it would overwrite its methods with
# copies. So objects that need such a class are copied from here.
_originals: dict[str, object] = {}


def is_handle(value: object) -> bool:
    """Return True if a value stands for an object."""
    return isinstance(value, str) and bool(HANDLE.fullmatch(value))


def handles_in(values: object) -> list[str]:
    """Return the handles in a config's plain values."""
    return list(dict.fromkeys(match[0] for match in HANDLE.finditer(str(values))))


def without_digests(text: str) -> str:
    """Return text with each handle shortened to its object's name, for display."""
    return HANDLE.sub(r"\2", text)


def with_short_handles(text: str) -> str:
    """Return text with each handle as NAME#DIGITS, for where two objects may have one name."""
    return HANDLE.sub(lambda match: f"{match[2]}#{match[1][:6]}", text)


def add(value: object, name: str, digest: str, pickled: bytes) -> str:
    """Keep an object as it is now, and return its handle."""
    handle = f"python_{digest[:12]}.{re.sub(r'[^A-Za-z0-9]+', '_', name).strip('_') or 'object'}"
    _pickles[handle] = pickled
    if b"_make_skeleton_" in pickled:  # cloudpickle has stored a class by value
        _originals[handle] = copy.deepcopy(value)
    return handle


def look_in(folder: Path) -> None:
    """Make the objects in a folder available to this process."""
    _folders.pop(folder.absolute(), None)
    _folders[folder.absolute()] = None


def load(handle: str, key: str) -> Any:
    """Return a new copy of an object, so that no user of it sees another's changes."""
    if handle in _originals:
        return copy.deepcopy(_originals[handle])
    try:
        return _Unpickler(io.BytesIO(_read(handle, key))).load()
    except (pickle.UnpicklingError, EOFError):
        raise InputError(
            f"{key} was given from Python, and its copy {_find_file(handle)} is damaged. "
            "Restore that file, or give the object to rlx.resume again."
        ) from None
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{key} was given from Python, and cannot be loaded here: {error}. "
            "Use the packages and the modules that it was made with."
        ) from None


def save(values: object, folder: Path) -> None:
    """Store in a folder each object that a config's plain values refer to."""
    for handle in handles_in(values):
        path, source, pickled = folder / f"{handle}.pkl", _find_file(handle), _read(handle, handle)
        if path.is_file() and path.read_bytes() == pickled:
            continue
        folder.mkdir(exist_ok=True)
        if source and source.read_bytes() == pickled:
            with contextlib.suppress(OSError):
                os.link(source, path)  # The jobs of a sweep share one copy of a large table.
                continue
        with atomic_write(path) as partial:
            partial.write_bytes(pickled)


def for_child(message: bytes) -> tuple[dict[str, bytes], list[Path]]:
    """Return the arguments of `inherit`, for a child process that gets a pickled message."""
    return {name: data for name, data in _pickles.items() if name.encode() in message}, [*_folders]


def inherit(pickles: Mapping[str, bytes], folders: list[Path]) -> None:
    """Make the parent's objects available to this process."""
    _pickles.update(pickles)
    _folders.update(dict.fromkeys(folders))


def _find_file(handle: str) -> Path | None:
    files = (folder / f"{handle}.pkl" for folder in reversed(list(_folders)))
    return next(filter(os.path.isfile, files), None)


def _read(handle: str, key: str) -> bytes:
    if handle in _pickles:
        return _pickles[handle]
    if file := _find_file(handle):
        return file.read_bytes()
    raise InputError(
        f"{key} stands for an object that was given from Python, and objects/{handle}.pkl is not "
        "in the run's folder. Restore that file, or give the object again from Python."
    )


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, stored: bytes) -> str:
        return _VARIABLE.sub(_read_variable, stored.decode(errors="surrogatepass"))


def _read_variable(match: re.Match[str]) -> str:
    watch_variable(name := match[1])
    if name not in os.environ:
        raise InputError(
            f"An object from Python holds a secret, which rlx does not store. It comes from the "
            f"environment variable {name}. Set that, and try again: export {name}=VALUE"
        )
    return os.environ[name]
