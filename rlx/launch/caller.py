"""What a launch has to know of whoever asked for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Caller:
    """The command or the Python call that starts a run."""

    owns_terminal: bool = True
    is_library: bool = False  # it wants exceptions, and its process must live on
    callbacks: Sequence[Any] = ()
    new_folders: Sequence[Path] = ()  # those that it has just made for the run, innermost first
