"""Each environment's last seed and the actions since: enough to rebuild it without pickling."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlx.envs.call_log import CallLog
from rlx.envs.seeds import training_seed

# An episode that runs longer than this is not replayed, so that memory stays bounded.
LONGEST_REPLAY = 200_000


class Journal:
    """The seeds and actions from which a resume rebuilds the environments.

    It also hands out the seeds: an episode gets a new one once `reseed_after` steps have passed.
    """

    def __init__(self, count: int, reseed_after: int, seed: int, rank: int, ranks: int) -> None:
        self._reseed_after = reseed_after
        self._run_seed, self._ranks = seed, ranks
        self._next_number = rank
        self.seeds = [0] * count
        self._seeded_at = [0] * count
        self.calls = CallLog(count)
        self.reseeds: dict[int, int] = {}
        # Each step's actions from `_first_step` on, as bytes: cheap to add to and to copy.
        self._first_step = 0
        self._actions: list[bytes] = []
        self._dtype: np.dtype[Any] | None = None
        self._shape: tuple[int, ...] = ()
        self._check_at_length = 0

    @property
    def steps(self) -> int:
        """The vector steps that have been noted, including those since forgotten."""
        return self._first_step + len(self._actions)

    def skip_seeds(self, count: int) -> None:
        """Move on by `count` seeds, past any that an earlier start has used."""
        self._next_number += count

    def fresh_seed(self, env: int) -> int:
        """A new seed, with which `env` is about to be reset."""
        self.reseeds.pop(env, None)
        self._note_seed(env, self._draw())
        return self.seeds[env]

    def append(self, actions: np.ndarray) -> np.ndarray:
        """Note a step's actions, and return them as they will be replayed."""
        if actions.dtype is not self._dtype or len(self._actions) >= self._check_at_length:
            actions = self._prepare_for(actions)
        self._actions.append(actions.tobytes())
        return actions

    def game_over(self, env: int) -> None:
        """Note that an environment was reset, with the seed on offer if it had one."""
        if env in self.reseeds:
            self._note_seed(env, self.reseeds.pop(env))

    def replay(self) -> Iterator[tuple[int, dict[int, int], np.ndarray | None]]:
        """For each step since the oldest seed: its number, the seeds that came before it, and its
        actions. The last is the step that is yet to be taken, and has none."""
        for step in range(min(self._seeded_at), self.steps + 1):
            due = {env: self.seeds[env] for env, at in enumerate(self._seeded_at) if at == step}
            if step == self.steps:
                yield step, due, None
            else:
                actions = np.frombuffer(self._actions[step - self._first_step], self._dtype)
                yield step, due, actions.reshape(self._shape).copy()

    @property
    def replay_length(self) -> int:
        """The steps since the oldest seed."""
        return self.steps - min(self._seeded_at)

    @property
    def has_reseeded(self) -> bool:
        """Whether a replay leaves out some environment's first steps."""
        return any(self._seeded_at)

    def can_replay(self) -> bool:
        """Whether every action since each environment's seed is still kept."""
        return min(self._seeded_at) >= self._first_step

    def state_dict(self) -> dict[str, Any]:
        """A copy of the seeds and actions."""
        return {
            "next_number": self._next_number,
            "steps": self.steps,
            "seeds": list(self.seeds),
            "seeded_at": list(self._seeded_at),
            "next_check": self._first_step + self._check_at_length,
            "reseeds": dict(self.reseeds),
            "first_step": self._first_step,
            "actions": b"".join(self._actions),
            "layout": None if self._dtype is None else (self._dtype, self._shape),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Put back what `state_dict` took."""
        self._next_number, self.reseeds = state["next_number"], dict(state["reseeds"])
        self.seeds, self._seeded_at = list(state["seeds"]), list(state["seeded_at"])
        self._first_step = state["first_step"]
        self._check_at_length = state["next_check"] - self._first_step
        self._dtype, self._shape = state["layout"] or (None, ())
        actions, steps = state["actions"], state["steps"] - self._first_step
        size = len(actions) // max(steps, 1)
        self._actions = [actions[step * size : (step + 1) * size] for step in range(steps)]

    def _draw(self) -> int:
        self._next_number += self._ranks
        return training_seed(self._run_seed, self._next_number - self._ranks)

    def _note_seed(self, env: int, seed: int) -> None:
        self.seeds[env], self._seeded_at[env] = seed, self.steps
        self.calls.note_seed(env)

    def _prepare_for(self, actions: np.ndarray) -> np.ndarray:
        if self._dtype is None or self._dtype == actions.dtype:
            # An equal type, such as an unpickled one, need not be the same object.
            self._dtype, self._shape = actions.dtype, actions.shape
        if len(self._actions) >= self._check_at_length:
            self._offer_seeds()
        # SB3's random and learnt actions can differ in type.
        return actions.astype(self._dtype, copy=False)

    def _offer_seeds(self) -> None:
        steps = self.steps
        for env, seeded_at in enumerate(self._seeded_at):
            if steps - seeded_at >= self._reseed_after and env not in self.reseeds:
                self.reseeds[env] = self._draw()
        first_needed = max(min(self._seeded_at), steps - LONGEST_REPLAY, self._first_step)
        del self._actions[: first_needed - self._first_step]
        self._first_step = first_needed
        self._check_at_length = len(self._actions) + self._reseed_after // 10
