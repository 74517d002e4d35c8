"""Choosing runs by their settings: `algo=ppo`, `tags=paper`, `seed=0,1`, `name=base*`."""

import fnmatch
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from rlx.config.secrets import masked
from rlx.config.validation import flatten
from rlx.errors import InputError, suggest
from rlx.runs.folder import RunFolder
from rlx.runs.history import algo_label
from rlx.runs.record import RunRecord, true_state

T = TypeVar("T")

_ALIASES = {"algo": ("algo.label",), "env": ("env.name", "env.id", "env.game")}
_VALUES_SHOWN = 8


@dataclass(frozen=True)
class Filter:
    """A key, and the values of which a run must have one. `text` is as it was typed."""

    key: str
    text: str
    values: list[Any]


def searchable(
    config: Mapping[str, Any], overrides: list[str], state: str, code: Mapping[str, Any]
) -> dict[str, Any]:
    """What a filter can ask of a run: its dotted keys, those of its Python `code`, and `state`."""
    unset: dict[str, Any] = {"name": None, "tags": []}
    settings = unset | flatten(masked(config)) | dict(code)
    label = {"algo.label": algo_label(config, overrides)} if config else {}
    return settings | label | {"logger": list(config.get("logger", {})), "state": state}


def searchable_of(run: RunFolder, record: RunRecord | None) -> dict[str, Any]:
    """The same for a run on disk. One that has no record matches no filter."""
    if record is None:
        return {}
    return searchable(record.config, record.overrides, true_state(run, record), record.python_code)


def select(
    runs: Sequence[T], settings_of: Callable[[T], Mapping[str, Any]], filters: Sequence[Filter]
) -> list[T]:
    """The runs that pass all filters. Raises, with the values that there are, if none does."""
    kept = [(run, settings_of(run) if filters else {}) for run in runs]
    known = list(dict.fromkeys(key for _, settings in kept for key in settings))
    for number, wanted in enumerate(filters if runs else []):
        keys = resolve_key(wanted.key, known)
        labels = (settings.get("algo.label") for _, settings in kept)
        if wanted.key == "algo" and not any(_matches(each, wanted) for each in labels):
            keys = [*keys, "algo.name"]  # Nobody typed it, but some choice may be built on it.
        found = [[settings[key] for key in keys if key in settings] for _, settings in kept]
        passed = [any(_matches(value, wanted) for value in values) for values in found]
        if not any(passed):
            asked = " ".join(f"{each.key}={each.text}" for each in filters[: number + 1])
            seen = list(dict.fromkeys(_text(values[0]) for values in found if values))
            shown = ", ".join(seen[:_VALUES_SHOWN] + ["..."] * (len(seen) > _VALUES_SHOWN))
            raise InputError(f"No run has {asked}. The values of {wanted.key} are: {shown or '-'}.")
        kept = [each for each, passes in zip(kept, passed, strict=True) if passes]
    return [run for run, _ in kept]


def resolve_key(word: str, known: Iterable[str]) -> Sequence[str]:
    """The keys that a word stands for: itself, an alias, or the only key that ends with it."""
    keys = list(known)
    if not keys:
        raise InputError(
            f"Unknown key {word}. It cannot choose among these logs, which record no settings."
        )
    if word in keys or word in _ALIASES:
        return _ALIASES.get(word, [word])
    same_ending = keys_ending(word, keys)
    if len(same_ending) != 1:
        hint = f" Write {' or '.join(same_ending)}." if same_ending else suggest(word, keys)
        raise InputError(f"Unknown key {word}: it is no option, and no run has that setting.{hint}")
    return same_ending


def keys_ending(word: str, keys: Iterable[str]) -> list[str]:
    """The keys whose last parts are a word. Settings come before the names in users' code."""
    found = [key for key in keys if key.endswith(f".{word}")]
    if settings := [key for key in found if not key.startswith(("code.", "earlier."))]:
        return settings
    # An argument that was given lies above the default of the class that gets it.
    return [key for key in found if key.count(".") == min(each.count(".") for each in found)]


def _matches(value: Any, wanted: Filter) -> bool:
    def equals(own: Any, other: Any) -> bool:
        if isinstance(own, str):
            return own == str(other) or fnmatch.fnmatchcase(own, str(other))
        return bool(own == other)

    if wanted.key in ("tags", "logger"):
        # [a,b] asks for both, and a,b for either.
        lists = [each if isinstance(each, list) else [each] for each in wanted.values]
        return any(all(any(equals(own, tag) for own in value) for tag in tags) for tags in lists)
    return value == wanted.text or any(equals(value, each) for each in wanted.values)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
