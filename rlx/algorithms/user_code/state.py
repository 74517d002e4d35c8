"""The state of a user's algorithm and callbacks, through `state_dict` and `load_state_dict`."""

import copy
import logging
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rlx.algorithms.host_memory import dumps, loads
from rlx.algorithms.user_code.callbacks import (
    is_fully_known,
    known_attributes,
    name_of,
    with_children,
)
from rlx.algorithms.user_code.edits import are_equal, is_plain
from rlx.algorithms.user_code.model_parts import running_state
from rlx.errors import InputError
from rlx.system.redaction import redacted

# An attribute's name, and then the keys that lead into it if it is a dict.
_Path = tuple[Any, ...]
_DEEPEST_STATE = 8

log = logging.getLogger(__name__)


class _Owner(NamedTuple):
    name: str
    instance: Any
    attributes: list[str]  # those that rlx saves for it
    prefix: str  # how the keys that configure it begin


class UserState:
    """Saves and restores a run's subclass and callbacks, which have just been built.

    `subclass` is the model, if its class is a user's. The first callbacks are those that the
    configuration has under `names`.
    """

    def __init__(self, subclass: Any, callbacks: Sequence[Any], names: Sequence[str]) -> None:
        self._subclass, self._callbacks, self._names = subclass, callbacks, names
        # Checksums, since an attribute may hold a secret, and this goes into checkpoints.
        self.as_built = {
            each.name: {path: _checksum(x) for path, x in _plain_attributes(each.instance).items()}
            for each in self._owners()
        }

    def copy(self) -> dict[str, bytes]:
        """Each object's state under its name."""
        copies = {}
        for name, owner, attributes, _ in self._owners():
            known = {key: vars(owner)[key] for key in attributes if key in vars(owner)}
            own = owner.state_dict() if _has_state(owner) else None
            try:
                # Pickled at once, so that a fault shows at the start and not at a checkpoint.
                copies[name] = dumps((known, _has_state(owner), own))
            except Exception as error:
                raise InputError(
                    f"What {name}.state_dict() returns cannot be saved: {error}. "
                    "Have it return numbers, text, arrays, tensors, and lists or dicts of those."
                ) from None
        return copies

    def has_newcomers(self, copies: Mapping[str, bytes]) -> bool:
        """Whether there is an object that `copy` did not see."""
        return any(each.name not in copies for each in self._owners())

    def restore(
        self,
        copies: Mapping[str, bytes],
        device: torch.device,
        forked: Mapping[str, Any],
        parent_as_built: Mapping[str, dict[_Path, int]],
    ) -> list[str]:
        """Put back what `copy` took, and return each reason why that may not be all.

        `forked` are the keys that a fork has changed, with their new values, which the state does
        not undo. `parent_as_built` is `as_built` of the run that made the copies.
        """
        unknown, new, left = [], [], dict(copies)
        for name, owner, _, prefix in self._owners():
            if name not in left:
                new.append(name)
                continue
            known, had_state, own = loads(left.pop(name), device)
            vars(owner).update(known)
            if had_state and _has_state(owner):
                if keys := {key: each for key, each in forked.items() if key.startswith(prefix)}:
                    self._load_under_keys(name, owner, own, keys, parent_as_built.get(name, {}))
                else:
                    owner.load_state_dict(own)
            elif owner is self._subclass or not is_fully_known(owner):
                unknown.append(name)
        reasons = {
            "rlx cannot know the state of {}, without state_dict and load_state_dict": unknown,
            "the checkpoint was made without {}": new,
            "the checkpoint was made with {}": list(left),
        }
        return [reason.format(", ".join(names)) for reason, names in reasons.items() if names]

    def _load_under_keys(
        self, name: str, owner: Any, state: Any, keys: dict[str, Any], parent: dict[_Path, int]
    ) -> None:
        """Load a state, but for what comes from a fork's keys.

        An attribute comes from them if it has a key's name, or if the constructor now gives it
        another value than in the parent run.
        """
        arguments = {key.rpartition(".")[2]: value for key, value in keys.items()}
        before, built = copy.deepcopy(_plain_attributes(owner)), self.as_built[name]
        _take_arguments(state, owner.state_dict(), arguments, depth=0)
        owner.load_state_dict(state)
        after = _plain_attributes(owner)
        named = [path for path in before if _argument_name(path[-1]) in arguments]
        derived = [x for x in before if x in parent and parent[x] != built.get(x)]
        # One that training has moved is a position, such as the step of the next evaluation.
        moved = [
            path
            for path in derived
            if path not in named
            and _checksum(after.get(path)) not in (parent[path], _checksum(before[path]))
        ]
        settings = [path for path in dict.fromkeys(named + derived) if path not in moved]
        # If nothing else holds the keys' values, a position has to start again from them.
        for path in settings or moved:
            if not are_equal(after.get(path), before[path]):
                _set_attribute(owner, path, before[path])
                message = "%s.%s is %s, from %s. The checkpoint had %s."
                log.info(
                    message, name, _dotted(path), before[path], ", ".join(keys), after.get(path)
                )
        for path in moved if settings else ():
            log.warning(
                "%s.%s goes on from the checkpoint's %s, though %s would start it at %s.",
                *(name, _dotted(path), after.get(path), ", ".join(keys), before[path]),
            )

    def _owners(self) -> Iterator[_Owner]:
        if self._subclass is not None:
            yield _Owner(type(self._subclass).__name__, self._subclass, [], "algo.")
        seen: Counter[str] = Counter()
        for index, outermost in enumerate(self._callbacks):
            key = self._names[index] if index < len(self._names) else index
            for callback in with_children([outermost]):
                seen[name := name_of(callback)] += 1
                numbered = name if seen[name] == 1 else f"{name} ({seen[name]})"
                yield _Owner(numbered, callback, known_attributes(callback), f"callbacks.{key}.")


def _has_state(owner: Any) -> bool:
    return hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")


def _plain_attributes(owner: object) -> dict[_Path, Any]:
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
    return zlib.crc32(redacted(ascii(value)).encode())


def _set_attribute(owner: object, path: _Path, value: Any) -> None:
    entries = vars(owner)
    for key in path[:-1]:
        entries = entries.setdefault(key, {})
    entries[path[-1]] = value


def _take_arguments(saved: Any, fresh: Any, arguments: dict[str, Any], depth: int) -> None:
    """Give a saved state the fork's arguments, wherever a fresh state has them.

    That reaches what is no attribute of the object, such as the `gamma` of its torch scheduler.
    """
    if type(saved) is not type(fresh) or depth > _DEEPEST_STATE:
        return
    if isinstance(saved, list | tuple):
        for saved_part, fresh_part in zip(saved, fresh, strict=False):
            _take_arguments(saved_part, fresh_part, arguments, depth + 1)
        return
    if not isinstance(saved, dict):
        saved, fresh = getattr(saved, "__dict__", {}), getattr(fresh, "__dict__", {})
    for key in [key for key in saved if key in fresh]:
        value, name = fresh[key], _argument_name(key)
        if not is_plain(value):
            _take_arguments(saved[key], value, arguments, depth + 1)
            continue
        # Under another name, only a value that is not 0 or 1 is likely to be the argument.
        is_telling = depth > 0 and isinstance(value, int | float) and value not in (0, 1)
        candidates = [x for each, x in arguments.items() if is_telling or each == name]
        if any(are_equal(value, each) for each in candidates):
            saved[key] = value


def _argument_name(key: object) -> str:
    return str(key).strip("_")


def _dotted(path: _Path) -> str:
    return ".".join(map(str, path))
