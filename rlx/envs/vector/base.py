"""What every back end offers: several environments, stepped together."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from gymnasium import Space, spaces

from rlx.envs.checks.contract import fits_shape

# An array, or a dict of arrays.
Observation = Any
CallKind = (
    Literal["get", "set", "has", "method", "is_wrapped", "render", "reset_info"]
    | Literal["pause", "state", "load_state", "snapshot", "light_rng", "recipe", "try_out"]
    | Literal["history"]
)


class End(NamedTuple):
    """An episode's end as the agent sees it. The environment has been reset already."""

    env: int
    final_observation: Observation
    truncated: bool  # cut short, so that its value is to be bootstrapped
    game_over: bool = True  # false for a lost life
    extras: tuple[Any, ...] = ()  # the values of env.info_keys, then the sums of env.info_sums
    broken: bool = False  # its worker failed, so it is no result


class Step(NamedTuple):
    """The result of stepping several environments once."""

    observations: Observation
    rewards: np.ndarray  # what the agent learns from
    scores: np.ndarray  # the raw rewards
    ends: list[End]
    infos: list[dict[str, Any]] | None = None  # only if they were asked for


class Call(NamedTuple):
    """Something to do to an environment between steps.

    The first five kinds are SB3's get_attr, set_attr, has_attr, env_method and env_is_wrapped.
    "render" gives a picture, whatever the render mode, and "reset_info" the last reset's info.
    "pause" spares it all steps until its next reset. "state" and "load_state" are those of
    `rlx.envs.state`, and "snapshot" gives an EnvSnapshot, or None if there is nothing to keep.
    "history" gives the length and the last entry of that snapshot's `trail`.
    "light_rng" says that the caller needs its global generators preserved, but not in full.
    "recipe" gives that of its Adaptation, if it has one. "try_out" gives a Trial, and leaves the
    environment unfit for anything else.
    """

    kind: CallKind
    name: str = ""
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] | None = None


class EnvSnapshot(NamedTuple):
    """What a checkpoint keeps of one environment, besides its seed and actions."""

    state_at_seed: bytes | None = None  # from just before its last seeded reset
    state: bytes | None = None
    history: int | None = None  # a checksum of its observations and rewards since that reset
    sources: dict[str, int] = {}  # noqa: RUF012
    attributes: dict[str, int] = {}  # noqa: RUF012
    changed_attributes: list[str] = []  # noqa: RUF012
    trail: bytes | None = None  # `history` after each step and reset, as 32-bit numbers
    attributes_at_seed: dict[str, int] = {}  # noqa: RUF012


class VectorEnv(Protocol):
    """Several environments in one process."""

    def spaces(self) -> tuple[Space[Any], Space[Any]]:
        """One environment's observation space and action space."""

    def reset(self, seeds: Mapping[int, int]) -> dict[int, Observation]:
        """Start a new game in the environments that `seeds` names."""

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int], with_infos: bool = False
    ) -> Step:
        """Step them all. One whose game ends is reset, with its seed in `reseeds` if any."""

    def call(self, envs: Sequence[int], call: Call) -> list[Any]:
        """Do something to some of the environments, and return each one's answer."""

    def close(self) -> None:
        """Close the environments."""


class Renderer(VectorEnv, Protocol):
    """One environment that can be watched, with no display."""

    def steps_per_second(self) -> float:
        """How many of the agent's steps make a second at true speed. Ask after the first step."""

    def frame(self) -> np.ndarray:
        """The current picture."""


def stack(observations: Sequence[Observation], space: Space[Any]) -> Observation:
    """Single observations as one array with a row for each, or a dict of such arrays."""
    if isinstance(space, spaces.Dict):
        return {key: stack([each[key] for each in observations], space[key]) for key in space}
    stacked = np.array(observations, dtype=space.dtype)
    if stacked.shape[1:] == space.shape:
        return stacked
    if not fits_shape(stacked.shape[1:], space.shape or ()):
        raise ValueError(
            f"an observation has the shape {stacked.shape[1:]}, and not that of {space}"
        )
    return stacked.reshape(len(stacked), *space.shape or ())


def concatenate(parts: Sequence[Observation]) -> Observation:
    """Join stacked observations."""
    if isinstance(parts[0], dict):
        return {key: np.concatenate([each[key] for each in parts]) for key in parts[0]}
    return np.concatenate(parts)


def row(observations: Observation, index: int) -> Observation:
    """A copy of one environment's observation."""
    if isinstance(observations, dict):
        return {key: row(value, index) for key, value in observations.items()}
    return copy.copy(observations[index])


def set_row(observations: Observation, index: int, observation: Observation) -> None:
    """Replace one environment's observation."""
    if isinstance(observations, dict):
        for key, value in observations.items():
            value[index] = observation[key]
    else:
        observations[index] = observation


def arrays(observations: Observation) -> list[np.ndarray]:
    """The arrays that observations consist of."""
    return list(observations.values()) if isinstance(observations, dict) else [observations]
