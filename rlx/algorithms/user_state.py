"""Saving and restoring the user's subclass and callbacks, through their own `state_dict`."""

import copy
import logging
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from rlx.algorithms.host_memory import dumps, loads
from rlx.algorithms.sb3.callbacks import (
    is_fully_known,
    known_attributes,
    name_of,
    with_children,
)
from rlx.algorithms.sb3.edits import are_equal, is_plain
from rlx.algorithms.sb3.namespaces import running_state
from rlx.errors import InputError
from rlx.system.redaction import redact

# An attribute's name, and then the keys that lead into it if it is a dict.
_Path = tuple[Any, ...]
_MAX_DEPTH = 8

log = logging.getLogger(__name__)


class _Owner(NamedTuple):
    """An object of the user's that may have state."""

    name: str
    instance: Any
    attributes: list[str]  # those that rlx saves for it
    key_prefix: str  # of the keys that configure it


class UserState:
    """The state of a run's subclass and callbacks."""

    def __init__(
        self,
        subclass: BaseAlgorithm | None,
        callbacks: Sequence[BaseCallback],
        names: Sequence[str],
    ) -> None:
        """Call this when the objects have just been built.

        `subclass` is the model, if its class is the user's. `names` are those under which the
        configuration has the first callbacks.
        """
        self._subclass, self._callbacks, self._names = subclass, callbacks, names
        # What each constructor has set, so that a fork can tell which attributes come from its
        # keys. These are checksums, since an attribute may hold a secret.
        self.as_built = {
            owner.name: {
                path: _checksum(value) for path, value in _plain_attributes(owner.instance).items()
            }
            for owner in self._owners()
        }

    def state_dict(self) -> dict[str, bytes]:
        """Return the pickled state of each object, under its name."""
        states = {}
        for name, owner, attributes, _ in self._owners():
            known = {key: vars(owner)[key] for key in attributes if key in vars(owner)}
            own_state = owner.state_dict() if _has_state(owner) else None
            try:
                # Pickle at once, so that a fault shows at the start and not at a checkpoint.
                states[name] = dumps((known, _has_state(owner), own_state))
            except Exception as error:
                raise InputError(
                    f"What {name}.state_dict() returns cannot be saved: {error}. "
                    "Have it return numbers, text, arrays, tensors, and lists or dicts of those."
                ) from None
        return states

    def added_since(self, states: Mapping[str, bytes]) -> list[str]:
        """Return the names of the objects that are not in a saved state."""
        return [owner.name for owner in self._owners() if owner.name not in states]

    def removed_since(self, states: Mapping[str, bytes]) -> list[str]:
        """Return the names of the objects that are only in a saved state."""
        current = {owner.name for owner in self._owners()}
        return [name for name in states if name not in current]

    def load_state_dict(
        self,
        states: Mapping[str, bytes],
        device: torch.device,
        forked_values: Mapping[str, Any],
        parent_as_built: Mapping[str, dict[_Path, int]],
    ) -> list[str]:
        """Restore what `state_dict` returned. Return the objects whose state rlx cannot know.

        `forked_values` are the keys that a fork has changed, with their new values, which the
        state must not undo. `parent_as_built` is `as_built` of the run that saved the state.
        """
        unknown = []
        for name, owner, _, prefix in self._owners():
            if name not in states:
                continue
            known, had_state, own_state = loads(states[name], device)
            vars(owner).update(known)
            changed = {key: value for key, value in forked_values.items() if key.startswith(prefix)}
            if not (had_state and _has_state(owner)):
                if owner is self._subclass or not is_fully_known(owner):
                    unknown.append(name)
            elif changed:
                self._load_forked(name, owner, own_state, changed, parent_as_built.get(name, {}))
            else:
                owner.load_state_dict(own_state)
        return unknown

    def _load_forked(
        self, name: str, owner: Any, state: Any, changed: dict[str, Any], parent: dict[_Path, int]
    ) -> None:
        """Load a state, but keep the attributes that come from the keys that a fork has changed.

        An attribute comes from them if it has a key's name, or if the constructor now gives it
        another value than in the parent run.
        """
        arguments = {key.rpartition(".")[2]: value for key, value in changed.items()}
        fresh, built = copy.deepcopy(_plain_attributes(owner)), self.as_built[name]
        _insert_arguments(state, owner.state_dict(), arguments, depth=0)
        owner.load_state_dict(state)
        loaded = _plain_attributes(owner)
        named = [path for path in fresh if _argument_name(path[-1]) in arguments]
        derived = [path for path in fresh if path in parent and parent[path] != built.get(path)]
        # An attribute that training has changed is a counter, such as the next evaluation's step.
        counters = [
            path
            for path in derived
            if path not in named
            and _checksum(loaded.get(path)) not in (parent[path], _checksum(fresh[path]))
        ]
        settings = [path for path in dict.fromkeys(named + derived) if path not in counters]
        keys = ", ".join(changed)
        # If nothing else holds the new values, the counters have to start again from them.
        for path in settings or counters:
            if not are_equal(loaded.get(path), fresh[path]):
                _set_attribute(owner, path, fresh[path])
                message = "%s.%s is %s, from %s. The checkpoint had %s."
                log.info(message, name, _dotted(path), fresh[path], keys, loaded.get(path))
        for path in counters if settings else ():
            message = "%s.%s goes on from the checkpoint's %s, though %s would start it at %s."
            log.warning(message, name, _dotted(path), loaded.get(path), keys, fresh[path])

    def _owners(self) -> Iterator[_Owner]:
        if self._subclass is not None:
            yield _Owner(type(self._subclass).__name__, self._subclass, [], "algo.")
        seen: Counter[str] = Counter()
        for index, outermost in enumerate(self._callbacks):
            key = self._names[index] if index < len(self._names) else index
            for callback in with_children([outermost]):
                name = name_of(callback)
                seen[name] += 1
                numbered = name if seen[name] == 1 else f"{name} ({seen[name]})"
                yield _Owner(numbered, callback, known_attributes(callback), f"callbacks.{key}.")


def _has_state(owner: Any) -> bool:
    return hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")


def _plain_attributes(owner: object) -> dict[_Path, Any]:
    """Return the numbers, texts and arrays in an object and its dicts, by path."""

    def leaves(entries: Mapping[Any, Any], path: _Path) -> Iterator[tuple[_Path, Any]]:
        for key, value in entries.items():
            if isinstance(value, dict) and len(path) < 2:
                yield from leaves(value, (*path, key))
            elif is_plain(key) and is_plain(value):
                yield (*path, key), value

    left_out = {"locals", "globals", *running_state(owner)}
    return dict(leaves({k: v for k, v in vars(owner).items() if k not in left_out}, ()))


def _checksum(value: object) -> int:
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    return zlib.crc32(redact(ascii(value)).encode())


def _set_attribute(owner: object, path: _Path, value: Any) -> None:
    entries = vars(owner)
    for key in path[:-1]:
        entries = entries.setdefault(key, {})
    entries[path[-1]] = value


def _insert_arguments(saved: Any, fresh: Any, arguments: dict[str, Any], depth: int) -> None:
    """Put a fork's arguments into a saved state, wherever a fresh state has them.

    This reaches values that are no attributes of the object, such as its scheduler's `gamma`.
    """
    if type(saved) is not type(fresh) or depth > _MAX_DEPTH:
        return
    if isinstance(saved, list | tuple):
        for saved_part, fresh_part in zip(saved, fresh, strict=False):
            _insert_arguments(saved_part, fresh_part, arguments, depth + 1)
        return
    if not isinstance(saved, dict):
        saved, fresh = getattr(saved, "__dict__", {}), getattr(fresh, "__dict__", {})
    for key in [key for key in saved if key in fresh]:
        value, name = fresh[key], _argument_name(key)
        if not is_plain(value):
            _insert_arguments(saved[key], value, arguments, depth + 1)
            continue
        # Under another name, only a value that is not 0 or 1 is likely to be the argument.
        is_distinctive = depth > 0 and isinstance(value, int | float) and value not in (0, 1)
        candidates = [
            new for argument, new in arguments.items() if is_distinctive or argument == name
        ]
        if any(are_equal(value, new) for new in candidates):
            saved[key] = value


def _argument_name(key: object) -> str:
    return str(key).strip("_")


def _dotted(path: _Path) -> str:
    return ".".join(map(str, path))
