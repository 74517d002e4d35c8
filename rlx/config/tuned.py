"""Finding the tuned values for an algorithm and an environment, in conf/tuned or a Zoo file."""

import functools
import importlib.resources
import re
from collections.abc import Mapping
from typing import Any

import yaml

from rlx.config.algorithms import ALGORITHMS
from rlx.config.suites import is_id, is_well_known
from rlx.config.validation import merged
from rlx.config.zoo import read_zoo_file, translate
from rlx.errors import InputError, suggest

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # ten times as quick


def shipped_values(algo: str, family: str, env_id: str | None, choice: str) -> dict[str, Any]:
    """The entry for an id or a preset; or else that of its family; or else the default one."""
    table = shipped_table(algo)
    name = _entry_for(env_id, table) if env_id else None
    name = name or (choice if choice in table and not is_id(choice) else family)
    if name not in table:
        return merged(table.get("always", {}), table.get("default", {}))
    credit = {"tuned_by": f"RL Zoo 2.9.2, entry {name}"}
    return merged(table.get("always", {}), credit | table[name])


def zoo_values(file: str, algo: str, family: str, env_id: str) -> dict[str, Any]:
    """The entry of a user's Zoo file that the Zoo would take."""
    entries = read_zoo_file(file)
    names = _entry_for(env_id.rpartition(":")[2], entries), family, "default"
    name = next((each for each in names if each in entries), None)
    if name is None:
        hint = suggest(env_id, entries) or f" It has {', '.join(entries)}."
        raise InputError(f"zoo={file} has no entry for {env_id}, and no default one.{hint}")
    try:
        values = translate(entries[name], is_atari=family == "atari")
    except ValueError as error:
        raise InputError(f"zoo={file}, entry {name}: {error}.") from None
    return merged(
        shipped_table(algo).get("always", {}), values | {"tuned_by": f"{file}, entry {name}"}
    )


@functools.cache
def shipped_table(algo: str) -> dict[str, Any]:
    """An algorithm's entries, by each of the names that they have."""
    file = importlib.resources.files("rlx.conf").joinpath("tuned", f"{algo}.yaml")
    entries = yaml.load(file.read_bytes(), _LOADER) if file.is_file() else {}
    return {name: entry for names, entry in entries.items() for name in names.split(", ")}


def tuned_ids() -> list[str]:
    """The ids that have an entry for some algorithm."""
    return sorted({name for algo in ALGORITHMS for name in shipped_table(algo) if is_id(name)})


def _entry_for(env_id: str, entries: Mapping[str, Any]) -> str | None:
    """The id itself, or else another version of the same task."""
    bare = env_id.rpartition(":")[2]
    if not is_well_known(env_id):
        return None
    same_task = [name for name in entries if is_id(name) and _task(name) == _task(bare)]
    return bare if bare in entries else max(same_task, default=None)


def _task(env_id: str) -> str:
    return re.sub(r"-v\d+$", "", env_id)
