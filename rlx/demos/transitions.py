"""`Transitions`: the steps of demonstrations, in the spaces of the policy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlx.envs.vector.base import Observation, concatenate, take_rows


class Transitions(NamedTuple):
    """Steps of whole episodes, one episode after another. Each field has a row for each step."""

    observations: Observation  # before normalisation
    actions: np.ndarray  # the actions that were taken
    labels: np.ndarray  # the demonstrator's actions, which differ where the clone was acting
    rewards: np.ndarray  # what the agent learns from, before normalisation
    next_observations: Observation
    terminated: np.ndarray
    truncated: np.ndarray  # never true together with `terminated`
    masks: np.ndarray | None = None  # the legal actions, if they are known

    @property
    def size(self) -> int:
        """The number of steps."""
        return len(self.rewards)

    @property
    def dones(self) -> np.ndarray:
        """For each step, whether its episode ended."""
        return self.terminated | self.truncated

    def take(self, rows: np.ndarray) -> "Transitions":
        """Return a copy of some steps."""
        return Transitions._make(None if part is None else take_rows(part, rows) for part in self)


def join(parts: Sequence[Transitions]) -> Transitions:
    """Return the steps of several `Transitions`, in order."""
    fields = zip(*parts, strict=True)
    return Transitions._make(None if field[0] is None else concatenate(field) for field in fields)
