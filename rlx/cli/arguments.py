"""Parsing a command's paths and key=value options. Hydra parses those of `train` and `tune`."""

import os
import re
import typing
from collections.abc import Collection
from pathlib import Path
from typing import TypeVar

from rlx.config.settings import defaults, describe, validate
from rlx.config.words import flag_error, parse_value, warn_of_repeated_groups
from rlx.errors import InputError
from rlx.runs.discovery import Filter, is_filter

T = TypeVar("T")

_KEY_VALUE = re.compile(r"\+{0,2}([A-Za-z_][\w.]*)=(.*)", re.DOTALL)
_FILTER_HELP = (
    "Any other key chooses runs: algo=ppo tags=paper seed=0,1 'name=base*' state=finished."
)


def parse_arguments(options: type[T], arguments: list[str], usage: str) -> tuple[list[Path], T]:
    """Return a command's paths, which must exist, and its options as an instance of `options`.

    A text option is taken as typed, so that a title or a file name needs no quotes for Hydra.
    """
    exit_on_help(arguments, "\n".join([usage.strip(), "", "Options:", *describe(options)]))
    types = typing.get_type_hints(options)
    paths, texts = split_arguments(arguments, defaults(options))
    values = {
        key: _unquoted(text) if types.get(key) in (str, str | None) else parse_value(key, text)
        for key, text in texts.items()
    }
    return paths, validate(options, values)


def parse_filtered_arguments(
    options: type[T], arguments: list[str], usage: str
) -> tuple[list[Path], T, list[Filter]]:
    """Like `parse_arguments`, but a key that is not an option becomes a filter on runs."""
    keys, filters, rest = defaults(options), [], []
    for argument in arguments:
        word = _KEY_VALUE.fullmatch(argument)
        if word and not os.path.exists(argument) and is_filter(word[1], keys):
            key, text = word[1], word[2]
            choices = [text] if text.startswith(("[", "{", "'", '"')) else text.split(",")
            filters.append(Filter(key, text, [parse_value(key, choice) for choice in choices]))
        else:
            rest.append(argument)
    return *parse_arguments(options, rest, f"{usage.strip()}\n\n{_FILTER_HELP}"), filters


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
        override = _KEY_VALUE.fullmatch(argument)
        # A sweep's folders may have names such as seed=3, so an existing path comes first.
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
