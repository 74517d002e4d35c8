"""Files that the user asked for: checked before the work, and written whole."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from rlx.errors import InputError
from rlx.runs.folder import owner_of
from rlx.system.atomic import replacing

FIGURE_FORMATS = (".png", ".svg", ".pdf")
_RESULTS = (".zip", ".pkl", ".pt", ".pth", ".npz", ".db")


def output_path(key: str, text: str, suffixes: Collection[str] = ()) -> Path:
    """The file that the option `key` names, checked before any work is done."""
    path = Path(os.path.expanduser(text))
    if os.path.isdir(path):
        raise InputError(f"{key}={text} is a folder. Name a file.")
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"{key}={text}: the name must end in {', '.join(suffixes)}.")
    folder = next(each for each in Path(os.path.abspath(path)).parents if os.path.exists(each))
    if not folder.is_dir():
        raise InputError(f"{key}={text}: {folder} is not a folder. Choose another place.")
    if not _is_stream(path) and not os.access(folder, os.W_OK):
        raise InputError(f"{key}={text}: {folder} is not writable. Choose another place.")
    return path


def refuse_overwriting(key: str, path: Path, inputs: Collection[Path]) -> None:
    """Raise if an output would replace one of the inputs, a run's file or a saved model."""
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise InputError(f"{key}={path} is one of the logs being read. Choose another name.")
    if owner := owner_of(path):
        raise InputError(f"{key}={path} is one of the files of {owner}. Choose another name.")
    if path.suffix.lower() in _RESULTS and os.path.exists(path):
        raise InputError(f"{key}={path} exists, and may hold results. Choose another name.")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Write an output file at one stroke, so that a viewer never sees half of it."""
    try:
        if _is_stream(path):
            with open(path, "wb") as file:
                yield file
        else:
            target = Path(os.path.realpath(path))
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target, durable=False) as partial, open(partial, "wb") as file:
                yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror or error}. Choose another place."
        ) from None


def _is_stream(path: Path) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)
