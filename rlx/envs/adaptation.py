"""Adapting the spaces that SB3 cannot take. A space that it can take is left as it is.

The "declared" space is the environment's own, and the policy gets the adapted one. A "leaf" is a
space that is neither a Dict nor a Tuple.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rlx.envs.wrappers import GymEnv, GymWrapper, ResetResult, StepResult
from rlx.errors import BrokenEnvironment, InputError

# The attribute of a model, and so the field of its model.zip, that holds `Adaptation.recipe`.
RECIPE_ATTRIBUTE = "declared_spaces"
# SB3's convolutions need this many pixels on each side.
SMALLEST_IMAGE = 36
_MAX_CHANNELS = 16
# SB3 makes each key of an observation an attribute of a torch ModuleDict, which has these already.
_RESERVED_KEYS = frozenset(
    {"keys", "values", "items", "update", "pop", "clear", "type", "to", "cpu", "cuda", "apply"}
    | {"float", "double", "half", "train", "training", "eval", "forward", "compile"}
    | {"parameters", "buffers", "modules", "children", "state_dict", ""}
)

LeafPath = tuple[Any, ...]  # the keys and positions that lead to a leaf


class Adaptation:
    """Converts between the declared spaces and the policy's. `notes` tell the user how."""

    def __init__(
        self, observation_space: Space[Any], action_space: Space[Any], images: bool
    ) -> None:
        self.observation = ObservationAdapter(observation_space, images=images)
        self.action = ActionAdapter(action_space)
        self.notes = [*self.observation.notes, *self.action.notes]
        self._arguments = observation_space, action_space, images

    @property
    def is_needed(self) -> bool:
        """Whether it changes any observation or action."""
        return bool(self.observation.notes) or self.action.is_needed

    @property
    def recipe(self) -> dict[str, Any]:
        """The arguments that build this adaptation again. They unpickle with Gymnasium alone."""
        observation_space, action_space, images = self._arguments
        return {
            "observation_space": _without_subclasses(observation_space),
            "action_space": _without_subclasses(action_space),
            "images": images,
        }


class Adapted(GymWrapper):
    """An environment in the spaces of its policy."""

    def __init__(self, env: GymEnv, adaptation: Adaptation) -> None:
        super().__init__(env)
        self.adaptation = adaptation
        self.observation_space = adaptation.observation.space
        self.action_space = adaptation.action.space

    def reset(self, **kwargs: Any) -> ResetResult:
        observation, info = self.env.reset(**kwargs)
        return self.adaptation.observation(observation), info

    def step(self, action: Any) -> StepResult:
        result = self.env.step(self.adaptation.action(action))
        return self.adaptation.observation(result[0]), *result[1:]


def adapt(env: GymEnv, *, images: bool) -> GymEnv:
    """Return the environment in spaces that SB3 takes. Most often that is `env` itself."""
    for name in "observation_space", "action_space":
        if not isinstance(space := getattr(env, name, None), Space):
            raise BrokenEnvironment(
                f"The environment's {name} is {space!r}. Set self.{name} in __init__, to a space "
                "from gymnasium.spaces, and not from the old gym.spaces."
            )
    adaptation = Adaptation(env.observation_space, env.action_space, images)
    return Adapted(env, adaptation) if adaptation.is_needed else env


# Observations.


class Leaf(NamedTuple):
    """One array of an adapted observation: its space, its conversion, and a note for the user."""

    space: Space[Any]
    convert: Callable[[Any], Any] | None = None
    note: str = ""


class ObservationAdapter:
    """Converts an observation, or a batch of them, to an array or a flat dict of arrays.

    `notes` says how, and is empty if nothing changes. Without `images`, images stay as they are,
    for a network of the user's that expects them so.
    """

    def __init__(self, declared: Space[Any], *, images: bool) -> None:
        self.notes: list[str] = []
        self.parts: dict[str, tuple[LeafPath, Leaf]] = {}  # by key in the adapted observation
        self._is_dict = isinstance(declared, spaces.Dict | spaces.Tuple)
        if isinstance(declared, spaces.Tuple) or any(len(path) > 1 for path, _ in leaves(declared)):
            self.notes.append("the observation becomes one flat Dict")
        for path, space in leaves(declared):
            name = f"observation {path_name(path)}" if path else "the observation"
            if is_text(space):
                self.notes.append(f"{name} is text, and is dropped")
                continue
            leaf = _adapt_leaf(space, name, images, self._is_dict)
            key = path_name(path).replace(".", "_")
            while path and (key in _RESERVED_KEYS or key in self.parts):
                key += "_"
            if len(path) == 1 and key != path[0] and isinstance(declared, spaces.Dict):
                self.notes.append(f"{name} is called {key!r}")
            if leaf.note:
                self.notes.append(f"{name} {leaf.note}")
            self.parts[key] = path, leaf
        if not self.parts:
            raise InputError(
                f"The observation space {declared} has no numbers to learn from. "
                "Encode the text as an array, in a Box."
            )
        self.space = declared
        if self.notes:
            adapted = [(key, leaf.space) for key, (_, leaf) in self.parts.items()]
            self.space = spaces.Dict(adapted) if self._is_dict else adapted[0][1]

    def __call__(self, observation: Any) -> Any:
        if not self.notes:
            return observation
        converted = {}
        for key, (path, leaf) in self.parts.items():
            value = value_at(observation, path)
            converted[key] = leaf.convert(np.asarray(value)) if leaf.convert else value
        return converted if self._is_dict else converted[""]

    def changes(self, key: str) -> bool:
        """Return whether the values under a key of a Dict observation are converted or moved."""
        path, leaf = self.parts.get(key, ((), None))
        return path != (key,) or bool(leaf and leaf.convert)


def is_large_image(space: Space[Any]) -> bool:
    """Return whether a space has the shape of an image that convolutions can take."""
    shape = space.shape or ()
    if not isinstance(space, spaces.Box) or len(shape) != 3:
        return False
    channels, shorter_side, _ = sorted(shape)
    return channels <= _MAX_CHANNELS and channels != shape[1] and shorter_side >= SMALLEST_IMAGE


def becomes_bytes(space: spaces.Box) -> bool:
    """Return whether a space is a float image with bounds that can be mapped onto 0 to 255."""
    if not is_large_image(space) or space.low.dtype.kind != "f":
        return False
    low, high = space.low, space.high
    return bool(low.min() >= -255 and low.max() < high.min() <= 255 and np.ptp(high) == 0)


def _adapt_leaf(space: Space[Any], name: str, images: bool, in_dict: bool) -> Leaf:
    match space:
        case spaces.Discrete() if space.start:
            start = int(space.start)
            return Leaf(spaces.Discrete(space.n), lambda value: value - start, "counts from 0")
        case spaces.MultiDiscrete() if space.nvec.ndim != 1 or space.start.any():
            flat = spaces.MultiDiscrete(space.nvec.ravel())
            note = "becomes a row that counts from 0"
            return Leaf(flat, lambda value: _flatten(value - space.start, space), note)
        case spaces.Discrete() | spaces.MultiDiscrete() | spaces.MultiBinary():
            return Leaf(space)
        case spaces.Box() if not space.shape:
            row = spaces.Box(space.low[None], space.high[None], dtype=space.low.dtype.type)
            return Leaf(row, lambda value: value[..., None], "becomes a row of one number")
        case spaces.Box():
            return _adapt_image(space, in_dict) if images else Leaf(space)
    raise InputError(
        f"SB3 cannot observe {name}, {space}, which has no fixed size. Have the environment, "
        "or one of env.wrappers, pad it to a Box."
    )


def _adapt_image(space: spaces.Box, in_dict: bool) -> Leaf:
    """Adapt a Box that is an image. Any other Box stays as it is."""
    shape = space.shape
    if becomes_bytes(space):
        low, high = float(space.low.min()), float(space.high.max())

        def to_bytes(value: np.ndarray) -> np.ndarray:
            return np.rint(np.clip((value - low) * (255 / (high - low)), 0, 255)).astype(np.uint8)

        note = f"is an image from {low:g} to {high:g}, and is rounded to bytes for convolutions"
        return Leaf(spaces.Box(0, 255, shape, np.uint8), to_bytes, note)
    if space.dtype != np.uint8 or space.low.any() or (space.high != 255).any():
        return Leaf(space)
    if len(shape) == 2 and min(shape) >= SMALLEST_IMAGE:
        grey = spaces.Box(0, 255, (1, *shape), np.uint8)
        return Leaf(grey, lambda value: value[..., None, :, :], "is an image, and gets a channel")
    # SB3 would give convolutions to every image in a Dict.
    if in_dict and len(shape) == 3 and sorted(shape)[1] < SMALLEST_IMAGE:
        row = spaces.Box(0, 1, (space.low.size,))
        note = "is too small an image for convolutions, and becomes a row from 0 to 1"
        return Leaf(row, lambda value: _flatten(value, space).astype(np.float32) / 255, note)
    return Leaf(space)


def _flatten(value: np.ndarray, space: Space[Any]) -> np.ndarray:
    """Flatten the axes of a space, and keep any batch axis before them."""
    return value.reshape(*value.shape[: value.ndim - len(space.shape or ())], -1)


# Actions.


class ActionAdapter:
    """Converts a policy's action, or a batch of them, to one that lies in the declared space.

    Discrete leaves become one Discrete or MultiDiscrete. If a Box is among the leaves, the action
    `is_mixed`: all leaves become one Box from -1 to 1, in which a discrete leaf has a number for
    each choice, and the largest number wins. `notes` is empty if actions keep their meaning, and
    are at most clipped or cast to the declared dtype.
    """

    def __init__(self, declared: Space[Any]) -> None:
        parts = [_checked_action(space, path_name(path)) for path, space in leaves(declared)]
        if not parts:
            raise InputError(f"The action space {declared} is empty. Give it an action.")
        self._declared = self.space = declared
        self.is_mixed = any(isinstance(part, spaces.Box) for part in parts)
        self.is_needed = not _is_exact_in_sb3(declared)
        self.notes: list[str] = []
        if _is_supported_by_sb3(declared):
            return
        if self.is_mixed:
            self.space = spaces.Box(-1, 1, (sum(map(mixed_width, parts)),))
        elif isinstance(declared, spaces.MultiBinary):
            self.space = spaces.MultiBinary(int(np.prod(declared.shape)))
        else:
            sizes = np.concatenate([choice_counts(part) for part in parts])
            self.space = spaces.MultiDiscrete(sizes) if len(sizes) > 1 else spaces.Discrete(*sizes)
        self.notes = [f"the policy acts in {self.space}, which is mapped onto {declared}"]

    def __call__(self, action: Any) -> Any:
        if not self.is_needed:
            return action
        action, declared = np.asarray(action), self._declared
        if not self.notes:
            if isinstance(declared, spaces.Box):
                return np.clip(action.astype(declared.dtype), declared.low, declared.high)
            return action.astype(declared.dtype)[()]
        remaining = action[..., None] if isinstance(self.space, spaces.Discrete) else action

        def convert_next(leaf: Any) -> Any:
            nonlocal remaining
            width = mixed_width(leaf) if self.is_mixed else len(choice_counts(leaf))
            values, remaining = remaining[..., :width], remaining[..., width:]
            shape = (*values.shape[:-1], *leaf.shape)
            if isinstance(leaf, spaces.Box):
                return _rescale(values.reshape(shape), leaf)
            if self.is_mixed:
                groups = np.split(values, np.cumsum(choice_counts(leaf))[:-1], axis=-1)
                values = np.stack([group.argmax(-1) for group in groups], axis=-1)
            return (values.reshape(shape) + getattr(leaf, "start", 0)).astype(leaf.dtype)[()]

        return build_nested(declared, convert_next)


def choice_counts(space: Any) -> np.ndarray:
    """Return the number of choices in each component of a discrete space."""
    if isinstance(space, spaces.MultiBinary):
        return np.full(np.prod(space.shape), 2)
    return np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)


def mixed_width(leaf: Space[Any]) -> int:
    """Return how many numbers of a mixed action belong to one leaf."""
    return leaf.low.size if isinstance(leaf, spaces.Box) else int(choice_counts(leaf).sum())


def _checked_action(space: Space[Any], name: str) -> Space[Any]:
    subject = f"The action {name}, {space}," if name else f"The action, {space},"
    if isinstance(space, spaces.Box):
        if not np.isfinite([space.low, space.high]).all():
            raise InputError(f"{subject} has no bounds, and SB3 needs them. Declare finite ones.")
    elif not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        raise InputError(
            f"{subject} is of a kind that no policy can choose from. Declare a Discrete or a Box, "
            "and convert it in step()."
        )
    return space


def _is_supported_by_sb3(space: Space[Any]) -> bool:
    """Return whether SB3's actions in a space mean what the environment expects."""
    match space:
        case spaces.Box():
            is_float = space.low.dtype.kind == "f"
            return bool(space.shape and is_float and (space.low < space.high).all())
        case spaces.Discrete():
            return not space.start
        case spaces.MultiDiscrete():
            return space.nvec.ndim == 1 and not space.start.any()
    return isinstance(space, spaces.MultiBinary) and isinstance(space.n, int)


def _is_exact_in_sb3(space: Space[Any]) -> bool:
    """Return whether SB3's actions also have the space's dtype, and never round past its bounds."""
    if not _is_supported_by_sb3(space):
        return False
    if isinstance(space, spaces.Box):
        highest = space.low + (space.high - space.low)  # as SB3 scales a saturated action
        return space.dtype != np.float16 and bool((highest <= space.high).all())
    return isinstance(space, spaces.MultiBinary) or space.dtype == np.int64


def _rescale(values: np.ndarray, space: spaces.Box) -> np.ndarray:
    """Map values from between -1 and 1 into a Box."""
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    fraction = (values.astype(np.float64) + 1) / 2
    if space.low.dtype.kind == "f":
        scaled = low + fraction * (high - low)
    else:
        scaled = np.floor(low + fraction * (high - low + 1))  # every integer gets an equal share
    return np.asarray(np.clip(scaled, low, high)).astype(space.dtype)


# Nested spaces.


def leaves(space: Space[Any], path: LeafPath = ()) -> Iterator[tuple[LeafPath, Space[Any]]]:
    """Yield the leaves of a space in order, each with its path."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def value_at(value: Any, path: LeafPath) -> Any:
    """Return the part of a nested value that a path leads to."""
    for key in path:
        value = value[key]
    return value


def build_nested(space: Space[Any], leaf_value: Callable[[Space[Any]], Any]) -> Any:
    """Build a value with the nesting of a space, by calling `leaf_value` for each leaf in order."""
    if isinstance(space, spaces.Dict):
        return {key: build_nested(part, leaf_value) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(build_nested(part, leaf_value) for part in space)
    return leaf_value(space)


def path_name(path: LeafPath) -> str:
    """Return a leaf's name, as messages and adapted Dicts have it: "arm/angle"."""
    return "/".join(map(str, path))


def is_text(space: Space[Any]) -> bool:
    """Return whether a space holds strings, as Text and MiniGrid's missions do."""
    return space.dtype is not None and space.dtype.kind == "U"


def _without_subclasses(space: Space[Any]) -> Space[Any]:
    """Return an equal space of Gymnasium's classes, which unpickles without the user's modules."""
    dtype: Any = space.dtype
    match space:
        case spaces.Dict():
            return spaces.Dict([(key, _without_subclasses(part)) for key, part in space.items()])
        case spaces.Tuple():
            return spaces.Tuple(map(_without_subclasses, space))
        case spaces.Box():
            return spaces.Box(space.low, space.high, space.shape, dtype)
        case spaces.Discrete():
            discrete = spaces.Discrete(space.n, start=space.start)
            discrete.dtype = np.dtype(dtype)  # the constructor takes one only since Gymnasium 1.2.2
            return discrete
        case spaces.MultiDiscrete():
            return spaces.MultiDiscrete(space.nvec, dtype, start=space.start)
        case spaces.MultiBinary():
            return spaces.MultiBinary(space.n)
    return spaces.Text(1) if is_text(space) else space
