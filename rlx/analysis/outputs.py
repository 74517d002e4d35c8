"""Output files that the user names: checking them before the work, and writing them safely."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from rlx.errors import InputError
from rlx.runs.folder import owner_of
from rlx.system.files import atomic_write

FIGURE_FORMATS = (".png", ".svg", ".pdf")
_RESULT_SUFFIXES = (".zip", ".pkl", ".pt", ".pth", ".npz", ".db")


def output_path(key: str, text: str, suffixes: Collection[str] = ()) -> Path:
    """Return the path that `key=text` names. Raise InputError if it cannot be written."""
    path = Path(os.path.expanduser(text))
    if os.path.isdir(path):
        raise InputError(f"{key}={text} is a folder. Name a file.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{key}={text}: the name must end in {', '.join(suffixes)}.")
    folder = next(filter(os.path.exists, Path(os.path.abspath(path)).parents))
    if not folder.is_dir():
        raise InputError(f"{key}={text}: {folder} is not a folder. Choose another place.")
    if not _is_stream(path) and not os.access(folder, os.W_OK):
        raise InputError(f"{key}={text}: {folder} is not writable. Choose another place.")
    return path


def refuse_overwriting(key: str, path: Path, inputs: Collection[Path]) -> None:
    """Raise InputError if an output would replace an input, a run's file or a saved model."""
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise InputError(f"{key}={path} is one of the logs being read. Choose another name.")
    if owner := owner_of(path):
        raise InputError(f"{key}={path} is one of the files of {owner}. Choose another name.")
    if path.suffix.lower() in _RESULT_SUFFIXES and os.path.exists(path):
        raise InputError(f"{key}={path} exists, and may hold results. Choose another name.")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Open an output file. It is replaced atomically, so that a viewer never sees half of it."""
    try:
        if _is_stream(path):
            with open(path, "wb") as file:
                yield file
        else:
            target = Path(os.path.realpath(path))
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(target, durable=False) as partial, open(partial, "wb") as file:
                yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Choose another place."
        ) from None


def _is_stream(path: Path) -> bool:
    """Return True for a pipe or a device, such as /dev/stdout, which cannot be replaced."""
    return os.path.exists(path) and not os.path.isfile(path)
