"""From the action that an SB3 policy gives to one that lies in the environment's own space."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rlx.envs.spaces.nesting import leaves, name_of, nested
from rlx.errors import InputError


class ActionAdapter:
    """Converts actions, or stacks of them. `notes` says how, where that changes their meaning.

    Discrete parts alone become one Discrete or MultiDiscrete. With a Box among them, all become one
    Box from -1 to 1, in which a discrete part has a number for each choice, and the largest wins.
    """

    def __init__(self, declared: Space[Any]) -> None:
        self._declared = declared
        parts = [_checked(space, name_of(path)) for path, space in leaves(declared)]
        if not parts:
            raise InputError(f"The action space {declared} is empty. Give it an action.")
        self.is_mixed = any(isinstance(each, spaces.Box) for each in parts)
        self.space, self.notes = declared, list[str]()
        self.is_needed = not _is_exact_in_sb3(declared)
        if _is_taken_by_sb3(declared):
            return
        if self.is_mixed:
            self.space = spaces.Box(-1, 1, (sum(map(width, parts)),))
        elif isinstance(declared, spaces.MultiBinary):
            self.space = spaces.MultiBinary(int(np.prod(declared.shape)))
        else:
            sizes = np.concatenate([choice_counts(each) for each in parts])
            self.space = spaces.MultiDiscrete(sizes) if len(sizes) > 1 else spaces.Discrete(*sizes)
        self.notes = [f"the policy acts in {self.space}, which is mapped onto {declared}"]

    def __call__(self, action: Any) -> Any:
        if not self.is_needed:
            return action
        action, space = np.asarray(action), self._declared
        if not self.notes:
            if isinstance(space, spaces.Box):
                return np.clip(action.astype(space.dtype), space.low, space.high)
            return action.astype(space.dtype)[()]
        rest = action[..., None] if isinstance(self.space, spaces.Discrete) else action

        def take(part: Any) -> Any:
            nonlocal rest
            count = width(part) if self.is_mixed else len(choice_counts(part))
            own, rest = rest[..., :count], rest[..., count:]
            if isinstance(part, spaces.Box):
                return _rescaled(own.reshape((*own.shape[:-1], *part.shape)), part)
            if self.is_mixed:
                scores = np.split(own, np.cumsum(choice_counts(part))[:-1], axis=-1)
                own = np.stack([each.argmax(-1) for each in scores], axis=-1)
            choices = own.reshape((*own.shape[:-1], *part.shape)) + getattr(part, "start", 0)
            return choices.astype(part.dtype)[()]

        return nested(space, take)


def _checked(space: Space[Any], name: str) -> Space[Any]:
    name = f"The action{f' {name}' if name else ''}, {space},"
    if isinstance(space, spaces.Box) and not np.isfinite([space.low, space.high]).all():
        raise InputError(f"{name} has no bounds, and SB3 needs them. Declare finite ones.")
    if not isinstance(
        space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    ):
        raise InputError(
            f"{name} is of a kind that no policy can choose from. Declare a Discrete or a Box, and "
            "convert it in step()."
        )
    return space


def _is_taken_by_sb3(space: Space[Any]) -> bool:
    """Whether SB3's own actions in a space mean what the environment takes them to."""
    match space:
        case spaces.Box():
            return bool(
                space.shape and space.low.dtype.kind == "f" and (space.low < space.high).all()
            )
        case spaces.Discrete():
            return not space.start
        case spaces.MultiDiscrete():
            return space.nvec.ndim == 1 and not space.start.any()
    return isinstance(space, spaces.MultiBinary) and isinstance(space.n, int)


def _is_exact_in_sb3(space: Space[Any]) -> bool:
    """Whether they also have its type, and cannot be rounded past its bounds."""
    if not _is_taken_by_sb3(space):
        return False
    if isinstance(space, spaces.Box):
        highest = space.low + (space.high - space.low)  # as SB3 scales a saturated action
        return space.dtype != np.float16 and bool((highest <= space.high).all())
    return isinstance(space, spaces.MultiBinary) or space.dtype == np.int64


def choice_counts(space: Any) -> np.ndarray:
    """The number of choices in each component of a discrete space."""
    if isinstance(space, spaces.MultiBinary):
        return np.full(np.prod(space.shape), 2)
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)


def width(space: Any) -> int:
    """How many numbers of a mixed action belong to one part."""
    return space.low.size if isinstance(space, spaces.Box) else int(choice_counts(space).sum())


def _rescaled(values: np.ndarray, space: spaces.Box) -> np.ndarray:
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    fraction = (values.astype(np.float64) + 1) / 2
    if space.low.dtype.kind == "f":
        scaled = low + fraction * (high - low)
    else:
        scaled = np.floor(low + fraction * (high - low + 1))  # each whole number gets an equal part
    return np.asarray(np.clip(scaled, low, high)).astype(space.dtype)
