"""Finding the user's own code by name."""

import importlib
import os
import sys
from types import ModuleType
from typing import Any

from rlx.errors import InputError, suggest


def look_for_modules_in(folder: str) -> None:
    """Add a folder to the search path: last, so that a stray `random.py` shadows nothing."""
    if os.path.isdir(folder) and folder not in sys.path:
        sys.path.append(folder)


def import_module(name: str, key: str) -> ModuleType:
    """Import a module that the setting `key` names. An error inside it keeps its traceback."""
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{key}: {name!r} is not a module's name, such as package.module.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"{key}: there is no module {name}. Install it, or run rlx from the folder "
            "that holds it, or add that folder to PYTHONPATH."
        ) from None


def import_object(path: str, key: str, *homes: str) -> Any:
    """Resolve `module.Name` or `module:Name`, or a bare `Name` in one of the `homes` modules."""
    module, _, name = path.replace(":", ".").rpartition(".")
    modules = [import_module(each, key) for each in ([module] if module else homes)]
    for each in modules:
        if hasattr(each, name):
            return getattr(each, name)
    hint = suggest(name, [known for each in modules for known in dir(each)])
    raise InputError(f"{key}: cannot find {path}.{hint or ' Give it as module.Name.'}")
