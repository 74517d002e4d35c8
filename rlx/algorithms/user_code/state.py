"""The state of a user's algorithm and callbacks, through `state_dict` and `load_state_dict`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from rlx.algorithms.host_memory import dumps, loads
from rlx.algorithms.user_code.callbacks import (
    is_fully_known,
    known_attributes,
    name_of,
    with_children,
)
from rlx.errors import InputError


def copy_user_state(subclass: Any, callbacks: Sequence[Any]) -> dict[str, bytes]:
    """Each object's state under its name. `subclass` is the model, if its class is a user's."""
    copies = {}
    for name, owner, attributes in _owners(subclass, callbacks):
        known = {key: vars(owner)[key] for key in attributes if key in vars(owner)}
        own = owner.state_dict() if _has_state(owner) else None
        try:
            # Pickled at once, so that a fault shows at the start and not at the first checkpoint.
            copies[name] = dumps((known, _has_state(owner), own))
        except Exception as error:
            raise InputError(
                f"What {name}.state_dict() returns cannot be saved: {error}. "
                "Have it return numbers, text, arrays, tensors, and lists or dicts of those."
            ) from None
    return copies


def restore_user_state(
    subclass: Any, callbacks: Sequence[Any], copies: dict[str, bytes], device: torch.device
) -> list[str]:
    """Put back what `copy_user_state` took, and return each reason why that may not be all."""
    unknown, new, left = [], [], dict(copies)
    for name, owner, _ in _owners(subclass, callbacks):
        if name not in left:
            new.append(name)
            continue
        known, had_state, own = loads(left.pop(name), device)
        vars(owner).update(known)
        if had_state and _has_state(owner):
            owner.load_state_dict(own)
        elif owner is subclass or not is_fully_known(owner):
            unknown.append(name)
    reasons = {
        "rlx cannot know the state of {}, without state_dict and load_state_dict": unknown,
        "the checkpoint was made without {}": new,
        "the checkpoint was made with {}": list(left),
    }
    return [reason.format(", ".join(names)) for reason, names in reasons.items() if names]


def _owners(subclass: Any, callbacks: Sequence[Any]) -> Iterator[tuple[str, Any, list[str]]]:
    if subclass is not None:
        yield type(subclass).__name__, subclass, []
    seen: Counter[str] = Counter()
    for callback in with_children(callbacks):
        seen[name := name_of(callback)] += 1
        yield name + f" ({seen[name]})" * (seen[name] > 1), callback, known_attributes(callback)


def _has_state(owner: Any) -> bool:
    return hasattr(owner, "state_dict") and hasattr(owner, "load_state_dict")
