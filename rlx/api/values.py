"""Writing the value of a keyword as a key=value word. An object becomes a handle."""

import dataclasses
import functools
import inspect
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlx.config.schema import all_sections, traits_of
from rlx.config.secrets import (
    concealed,
    goes_to_user_code,
    is_under_secret_key,
    pickle_without_secrets,
)
from rlx.config.words import as_word, parse_value
from rlx.errors import InputError
from rlx.runs.python_code import describe_value
from rlx.system import objects

_GROUPS = "env", "algo", "hardware"
# The user's code gets a longer list as an object. Hydra is slow to read one, and no label shows it.
_MAX_LIST_LENGTH = 32


class ValueWriter:
    """Writes the keywords of one call. In a sweep, a list stands for several values."""

    def __init__(self, is_sweep: bool) -> None:
        self._is_sweep = is_sweep
        self.modules: set[str] = set()  # the user's modules that the objects come from

    def words(self, key: str, value: object) -> list[str]:
        """Return the words that give a key its value."""
        if isinstance(value, Mapping) and _is_free_form_group(key):
            # Each entry is a word, so that it is added to what the recipe or the run has.
            return [self._word(_entry_key(key, name), [item]) for name, item in value.items()]
        is_swept = self._is_sweep and _is_several_values(key, value)
        return [self._word(key, list(value) if is_swept else [value])]  # type: ignore[call-overload]

    def _word(self, key: str, choices: list[object]) -> str:
        if not choices:
            raise InputError(f"{key} has no values. Give it some.")
        if key in _GROUPS:
            if not all(isinstance(choice, str) for choice in choices):
                remedy = " A subclass is config={'algo._target_': CLASS}." if key == "algo" else ""
                raise InputError(f"{key}= takes a name, and got {choices[0]!r}.{remedy}")
            return f"{key}={','.join(map(str, choices))}"
        return f"{key}={','.join(as_word(self._plain(key, choice)) for choice in choices)}"

    def _plain(self, key: str, value: Any) -> Any:
        """Return a value as plain data. The user's code gets back exactly what it was given."""
        if isinstance(value, np.number | np.bool_ | np.str_):
            value = value.item()
        if value is None or type(value) in (bool, int, float, str):
            return value
        if not goes_to_user_code(key):
            return self._setting(key, value)
        if type(value) is list and len(value) <= _MAX_LIST_LENGTH:
            return [self._plain(key, item) for item in value]
        if type(value) is dict and len(value) <= _MAX_LIST_LENGTH and all(map(_is_name, value)):
            return {name: self._plain(f"{key}.{name}", item) for name, item in value.items()}
        return self._handle(key, value)

    def _setting(self, key: str, value: Any) -> Any:
        """Return the plain form of a value for one of rlx's own keys."""
        if isinstance(value, str | os.PathLike):  # A Run is a path too.
            return str(os.fspath(value))
        if isinstance(value, list | tuple | range | np.ndarray):
            return [self._plain(key, item) for item in value]
        if isinstance(value, Mapping):
            entries = ((self._plain(key, name), item) for name, item in value.items())
            return {name: self._plain(f"{key}.{name}", item) for name, item in entries}
        if callable(value) or hasattr(value, "predict"):
            return _import_path(value) or self._handle(key, value)
        raise InputError(
            f"{key} cannot be a {type(value).__name__}. Give it a number, text, a list, a dict, a "
            "path, a class or a function."
        )

    def _handle(self, key: str, value: object) -> str:
        """Keep a pickled copy of an object, and return the handle that stands for it."""
        if is_under_secret_key(key):
            raise InputError(
                f"{key} is named like a secret, and a {type(value).__name__} would be stored with "
                "the run. Give it as text or as a dict of texts, or else give it another name."
            )
        described = describe_value(value)
        self.modules.update(described.modules)
        references = {
            secret: concealed(secret, f"{key}.{name}") for secret, name in described.secrets.items()
        }
        try:
            pickled = pickle_without_secrets(value, key, references)
            return objects.add(value, described.name, described.digest, pickled)
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"{key} cannot be pickled, so rlx cannot store it or send it to other processes: "
                f"{error}. Pass what it is made from, such as a path."
            ) from None


def _import_path(value: Any) -> str | None:
    """Return module.Name for a class or a function that any process can import."""
    if not (inspect.isclass(value) or inspect.isfunction(value)) or value.__module__ == "__main__":
        return None
    is_importable = getattr(sys.modules.get(value.__module__), value.__name__, None) is value
    return f"{value.__module__}.{value.__name__}" if is_importable else None


def _is_name(name: object) -> bool:
    """Return True for a dict's key that Hydra reads back as the same text."""
    is_word = isinstance(name, str) and name.isascii() and name.isidentifier()
    return is_word and parse_value("key", str(name)) == name  # unlike null, true or nan


def _is_free_form_group(key: str) -> bool:
    """Return True for a key such as env.kwargs, and False for the keys under it."""
    return traits_of(key).free_form and not traits_of(key.rpartition(".")[0]).free_form


def _entry_key(key: str, name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise InputError(f"{key} has the key {name!r}. Use a name of letters, digits and _.")
    return f"{key}.{name}"


def _is_several_values(key: str, value: object) -> bool:
    """Return True if a sweep tries each item of `value`."""
    if goes_to_user_code(key):
        return isinstance(value, list | range)
    if not isinstance(value, list | tuple | range | np.ndarray):
        return False
    if key in _keys_of_lists() or key.endswith(".net_arch"):
        return len(value) > 0 and all(isinstance(item, list | tuple) for item in value)
    return True


@functools.cache
def _keys_of_lists() -> set[str]:
    """Return the keys whose one value is a list."""
    return {"logger", "tune.space"} | {
        prefix + field.name
        for prefix, section in all_sections()
        for field in dataclasses.fields(section)
        if "list[" in str(field.type)
    }
