"""`VectorEnv`, the interface to several copies of an environment that step together.

Actions go in as one array with a row for each copy, and observations and rewards come out the same
way. A copy whose episode ends is reset within the same step, as in SB3.

A "game" is what gets a score. It is one episode, unless the agent sees each lost life as an episode
of its own, as on Atari.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from gymnasium import Env, Space, spaces

from rlx.errors import RunError

if TYPE_CHECKING:
    from rlx.envs.trial import Trial

# An array, or a dict of arrays. Which of the two is known only from the observation space.
Observation = Any


class EndedEpisodes(NamedTuple):
    """The episodes that ended in one step. Every field has one row for each of them."""

    indices: np.ndarray  # of the copies, in ascending order
    final_observations: Observation
    truncated: np.ndarray  # True if the episode was cut short, so its value is bootstrapped
    game_over: np.ndarray  # False if only a life was lost, and the game and its score go on
    extras: list[tuple[Any, ...]]  # the values of env.info_keys, then the sums of env.info_sums


class Step(NamedTuple):
    """The result of stepping every copy once."""

    observations: Observation  # a copy whose episode ended shows the start of its next one
    rewards: np.ndarray  # what the agent learns from
    scores: np.ndarray  # the raw rewards, before any clipping or shaping
    ended: EndedEpisodes | None = None
    infos: list[dict[str, Any]] | None = None  # only under `with_infos`
    failed: tuple[int, ...] = ()  # the copies whose episode ended because their worker failed
    # The copies of a batched simulator that will spend the next step on their reset, if any. Their
    # rows of `observations` still show the episode that has ended.
    awaiting_reset: np.ndarray | None = None

    @property
    def dones(self) -> np.ndarray:
        """For each copy, whether its episode ended."""
        dones = np.zeros(len(self.rewards), dtype=bool)
        if self.ended:
            dones[self.ended.indices] = True
        return dones

    @property
    def game_over(self) -> np.ndarray:
        """For each copy, whether its whole game ended, and not just a life."""
        game_over = np.zeros(len(self.rewards), dtype=bool)
        if self.ended:
            game_over[self.ended.indices] = self.ended.game_over
        return game_over

    def extras_of(self, index: int) -> tuple[Any, ...]:
        """Return the extras of a copy whose episode ended in this step."""
        assert self.ended
        return self.ended.extras[self.ended.indices.searchsorted(index)]


class EnvSnapshot(NamedTuple):
    """What a checkpoint keeps of one copy, besides its seed and its actions.

    The states come from `rlx.envs.state`. The checksums exist only for an environment with user
    code in it, and let a resume verify its replay.
    """

    state_at_seed: bytes | None = None  # the state just before the last seeded reset
    state: bytes | None = None
    history: int | None = None  # a checksum of the observations and rewards since that reset
    sources: dict[str, int] = {}  # noqa: RUF012  # a checksum of each of the user's modules
    attributes: dict[str, int] = {}  # noqa: RUF012  # a checksum of each unsaved attribute
    changed_attributes: list[str] = []  # noqa: RUF012  # changed since the first reset
    trail: bytes | None = None  # `history` after every step and reset, as 32-bit numbers
    attributes_at_seed: dict[str, int] = {}  # noqa: RUF012  # `attributes` after that reset


class VectorEnv(ABC):
    """Several copies of an environment that step together.

    A subclass sets `num_envs` and the spaces of one copy, and implements `reset` and `step`. The
    other methods take the `indices` of some copies, and most return one result for each. Their
    defaults suit a simulator whose copies are not Python objects and repeat from a seed.
    """

    num_envs: int
    observation_space: Space[Any]
    action_space: Space[Any]
    adaptation_recipe: dict[str, Any] | None = None  # if rlx has adapted the declared spaces

    @abstractmethod
    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Observation:
        """Start a new game in some copies, and return their first observations, stacked.

        `indices` are in ascending order, and `seeds` has one seed for each.
        """

    @abstractmethod
    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int] = {}, with_infos: bool = False
    ) -> Step:
        """Step every copy. One whose game ends is reset, with its seed in `reseeds` if it has one.

        The caller may keep the arrays of the result, so later steps must not write into them.
        """

    def close(self) -> None:  # noqa: B027
        """Release the simulator."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def indices(self) -> range:
        """The indices of all copies."""
        return range(self.num_envs)

    def pause(self, indices: Sequence[int]) -> None:  # noqa: B027
        """Let `step` skip these copies until their next reset. Their rows are then meaningless."""

    # What SB3's VecEnv offers to callbacks.

    def get_attr(self, indices: Sequence[int], name: str) -> list[Any]:
        """Return an attribute of each copy."""
        raise AttributeError(f"These environments have no {name}.")

    def set_attr(self, indices: Sequence[int], name: str, value: object) -> None:
        """Set an attribute of each copy."""
        raise AttributeError(f"{name} cannot be set on these environments.")

    def has_attr(self, indices: Sequence[int], name: str) -> list[bool]:
        """Return whether each copy has an attribute."""
        return [False for _ in indices]

    def env_method(
        self, indices: Sequence[int], name: str, /, *args: Any, **kwargs: Any
    ) -> list[Any]:
        """Call a method of each copy."""
        return [method(*args, **kwargs) for method in self.get_attr(indices, name)]

    def is_wrapped(self, indices: Sequence[int], wrapper: str) -> list[bool]:
        """Return whether each copy has a wrapper, which is given by its `qualified_name`."""
        return [False for _ in indices]

    def render(self, indices: Sequence[int]) -> list[np.ndarray | None]:
        """Return an RGB picture of each copy."""
        return [None for _ in indices]

    def reset_infos(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        """Return the `info` of each copy's last reset."""
        return [{} for _ in indices]

    def gym_envs(self) -> list[Env[Any, Any]] | None:
        """Return the copies themselves, if they all are Gymnasium environments in this process."""
        return None

    # What resumes, evaluations and checks need.

    def save_state(self, indices: Sequence[int]) -> list[bytes | None]:
        """Return what each copy carries from one episode to the next, or None for nothing."""
        return [None for _ in indices]

    def load_state(
        self,
        indices: Sequence[int],
        state: bytes | None,
        *,
        only_wrappers: bool = False,
        frozen: bool = False,
    ) -> list[list[str]]:
        """Load a saved state into each copy. See `rlx.envs.state.load_state` for the details."""
        return [[] for _ in indices]

    def snapshot(self, indices: Sequence[int]) -> list[EnvSnapshot]:
        """Return what a checkpoint keeps of each copy."""
        return [EnvSnapshot() for _ in indices]

    def trail_end(self, indices: Sequence[int]) -> list[tuple[int, int] | None]:
        """Return the length and the last entry of each copy's `EnvSnapshot.trail`, if any."""
        return [None for _ in indices]

    def try_out(
        self, indices: Sequence[int], steps: int, seconds: float, cautious: bool
    ) -> "list[Trial | None]":
        """Run `rlx.envs.trial.try_out` on each copy. That patches the copy, so close it next."""
        return [None for _ in indices]

    def use_fast_rng_swap(self) -> None:  # noqa: B027
        """Declare that the caller draws nothing from `random`, and no normals from `np.random`.

        Keeping the copies' draws apart from the caller's is then faster. See `PreservedRng`.
        """


class Renderer(VectorEnv):
    """A single copy that draws frames for a video, with no display."""

    @abstractmethod
    def frame(self) -> np.ndarray:
        """Return the current picture."""

    @abstractmethod
    def steps_per_second(self) -> float:
        """Return how many agent steps make one second at true speed. Call it after a step."""


def qualified_name(cls: type) -> str:
    """Return a class's full name. Sending SB3's classes themselves to a worker would load torch."""
    return f"{cls.__module__}.{cls.__qualname__}"


def stack(observations: Sequence[Observation], space: Space[Any]) -> Observation:
    """Copy single observations into one batch, with the dtype and the shape of their space."""
    if space.shape is None and isinstance(space, spaces.Dict):  # the first test is much faster
        return {key: stack([single[key] for single in observations], space[key]) for key in space}
    stacked = np.array(observations, dtype=space.dtype)
    if stacked.shape[1:] == space.shape:
        return stacked
    if not shapes_match(stacked.shape[1:], space.shape or ()):
        raise ValueError(
            f"an observation has the shape {stacked.shape[1:]}, and not that of {space}"
        )
    return stacked.reshape(len(stacked), *space.shape or ())


def shapes_match(actual: tuple[int, ...], declared: tuple[int, ...]) -> bool:
    """Return whether two shapes differ only by axes of length 1."""
    return [size for size in actual if size != 1] == [size for size in declared if size != 1]


def concatenate(batches: Sequence[Observation]) -> Observation:
    """Join batches of observations. A single batch is returned as it is."""
    if len(batches) == 1:
        return batches[0]
    if isinstance(batches[0], dict):
        return {key: np.concatenate([batch[key] for batch in batches]) for key in batches[0]}
    return np.concatenate(batches)


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to each array in a value of a Dict space, a Tuple space or any other."""
    if isinstance(value, dict):
        return {key: map_nested(function, part) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(map_nested(function, part) for part in value)
    return function(value)


def take_rows(batch: Observation, rows: int | Sequence[int] | np.ndarray) -> Observation:
    """Return `batch[rows]`, also for nested arrays."""
    return batch[rows] if type(batch) is np.ndarray else map_nested(lambda part: part[rows], batch)


def set_rows(
    batch: Observation, rows: int | Sequence[int] | np.ndarray, values: Observation
) -> None:
    """Set `batch[rows] = values`, also for nested arrays."""
    if isinstance(batch, dict | tuple):
        for key in batch if isinstance(batch, dict) else range(len(batch)):
            set_rows(batch[key], rows, values[key])
    else:
        batch[rows] = values


def arrays_in(batch: Observation) -> list[np.ndarray]:
    """Return the arrays that make up a batch of observations."""
    return list(batch.values()) if isinstance(batch, dict) else [batch]


def check_step(step: Step) -> None:
    """Raise RunError if an observation or a reward of a step is NaN or infinite."""
    check_finite(step.observations, "observation")
    check_finite(step.rewards, "reward")
    if step.scores is not step.rewards:
        check_finite(step.scores, "reward")
    if step.ended:
        check_finite(step.ended.final_observations, "observation", step.ended.indices)


def check_finite(batch: Observation, what: str, indices: np.ndarray | None = None) -> None:
    """Raise RunError if a value is NaN or infinite. `indices` gives the copy of each row."""
    if isinstance(batch, dict):
        for part in batch.values():
            check_finite(part, what, indices)
    elif batch.dtype.kind == "f" and not math.isfinite(_quick_total(batch)):
        for position in np.argwhere(~np.isfinite(batch)):
            index = position[0] if indices is None else indices[position[0]]
            value = batch[tuple(position)]
            raise RunError(
                f"Environment {index} returned a NaN or infinite {what} ({value}). "
                "Nothing was learnt from it. Mend the environment, then resume."
            )


def _quick_total(batch: np.ndarray) -> float:
    """Return a sum that is finite only if all values are. That is faster than testing each."""
    flat = batch.ravel()
    return sum(flat.tolist()) if flat.size <= 32 else np.vdot(flat, flat)
