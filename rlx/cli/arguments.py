"""Positional paths and key=value options, for every command but train."""

import dataclasses
import os
import re
import typing
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

from rlx.config.overrides import flag_error, parse_value, warn_of_repeated_groups
from rlx.config.validation import describe, validate
from rlx.errors import InputError

T = TypeVar("T")

_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.]*)=(.*)", re.DOTALL)


def parse_arguments(options: type[T], arguments: list[str], usage: str) -> tuple[list[Path], T]:
    """Split a command's arguments into existing paths and a section of options.

    A text option is taken as typed, so that a title or a file name needs no second quoting.
    """
    exit_on_help(arguments, "\n".join([usage.strip(), "", "Options:", *describe(options)]))
    types = typing.get_type_hints(options)
    keys = [field.name for field in dataclasses.fields(options)]  # type: ignore[arg-type]
    paths, texts = split_arguments(arguments, keys)
    values = {
        key: _unquoted(text) if types.get(key) in (str, str | None) else parse_value(key, text)
        for key, text in texts.items()
    }
    return paths, validate(options, values)


def exit_on_help(arguments: list[str], text: str) -> None:
    """Print `text` and exit if the arguments ask for help."""
    if "--help" in arguments or "-h" in arguments:
        print(text)
        raise SystemExit(0)


def split_arguments(
    arguments: list[str], keys: Collection[str]
) -> tuple[list[Path], dict[str, str]]:
    """Split arguments into existing paths and the text of each key=value."""
    paths: list[Path] = []
    texts: dict[str, str] = {}
    for position, argument in enumerate(arguments):
        override = _OVERRIDE.fullmatch(argument)
        # Sweep folders are often named like overrides.
        if os.path.exists(argument) and not (override and override[1] in keys):
            paths.append(Path(argument))
        elif override:
            texts[override[1]] = override[2]
        elif argument.startswith("-"):
            raise flag_error(arguments[position:], keys)
        else:
            raise InputError(f"No such file or folder: {argument}. Check the path.")
    warn_of_repeated_groups(arguments)
    return paths, texts


def _unquoted(text: str) -> str | None:
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    return None if text == "null" else text
