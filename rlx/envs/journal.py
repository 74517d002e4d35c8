"""Each environment's last seed and the actions since: enough to rebuild it without pickling."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlx.envs.seeds import training_seed

# An episode that runs longer than this is not replayed, so that memory stays bounded.
LONGEST_REPLAY = 200_000


class Journal:
    """Also hands out the seeds: a game gets a new one once `reseed_after` steps have passed."""

    def __init__(self, count: int, reseed_after: int, seed: int, rank: int, ranks: int) -> None:
        self._reseed_after = reseed_after
        self._run_seed, self._ranks = seed, ranks
        self._next_number = rank
        self._steps = 0
        self._seeds = [0] * count
        self._seeded_at = [0] * count
        self._next_check = 0
        self.reseeds: dict[int, int] = {}
        # The actions from step `_first_step` on, as bytes: cheap to add to and to copy.
        self._first_step = 0
        self._actions = bytearray()
        self._layout: tuple[np.dtype[Any], tuple[int, ...]] | None = None

    def skip_seeds(self, count: int) -> None:
        self._next_number += count

    def fresh_seed(self, env: int) -> int:
        """A new seed, with which `env` is about to be reset."""
        self.reseeds.pop(env, None)
        self._note_seed(env, self._draw())
        return self._seeds[env]

    def record(self, actions: np.ndarray) -> np.ndarray:
        """Note a step's actions, and return them as they will be replayed."""
        if self._layout is None:
            self._layout = actions.dtype, actions.shape
        # SB3's random and learnt actions can differ in type.
        actions = actions.astype(self._layout[0], copy=False)
        if self._steps >= self._next_check:
            self._offer_seeds(actions.nbytes)
        self._actions += actions.tobytes()
        self._steps += 1
        return actions

    def game_over(self, env: int) -> None:
        if env in self.reseeds:
            self._note_seed(env, self.reseeds.pop(env))

    def replay(self) -> Iterator[tuple[np.ndarray | None, dict[int, int]]]:
        """For each step, its actions and then the environments to reset.

        Those whose turn has not come yet just idle along, since some back ends step all or none.
        """
        start = min(self._seeded_at)
        yield None, dict(enumerate(self._seeds))
        if self._layout is None:
            return
        dtype, shape = self._layout
        actions = np.frombuffer(bytes(self._actions), dtype).reshape(-1, *shape)
        for step in range(start, self._steps):
            due = {
                env: self._seeds[env] for env, at in enumerate(self._seeded_at) if at == step + 1
            }
            yield actions[step - self._first_step].copy(), due

    def can_replay(self) -> bool:
        return min(self._seeded_at) >= self._first_step

    def state_dict(self) -> dict[str, Any]:
        return {
            "next_number": self._next_number,
            "steps": self._steps,
            "seeds": list(self._seeds),
            "seeded_at": list(self._seeded_at),
            "next_check": self._next_check,
            "reseeds": dict(self.reseeds),
            "first_step": self._first_step,
            "actions": bytes(self._actions),
            "layout": self._layout,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._next_number, self._steps = state["next_number"], state["steps"]
        self._seeds, self._seeded_at = list(state["seeds"]), list(state["seeded_at"])
        self._next_check, self.reseeds = state["next_check"], dict(state["reseeds"])
        self._first_step, self._layout = state["first_step"], state["layout"]
        self._actions = bytearray(state["actions"])

    def _draw(self) -> int:
        self._next_number += self._ranks
        return training_seed(self._run_seed, self._next_number - self._ranks)

    def _note_seed(self, env: int, seed: int) -> None:
        self._seeds[env], self._seeded_at[env] = seed, self._steps

    def _offer_seeds(self, bytes_per_step: int) -> None:
        for env, seeded_at in enumerate(self._seeded_at):
            if self._steps - seeded_at >= self._reseed_after and env not in self.reseeds:
                self.reseeds[env] = self._draw()
        first_needed = max(min(self._seeded_at), self._steps - LONGEST_REPLAY, self._first_step)
        del self._actions[: (first_needed - self._first_step) * bytes_per_step]
        self._first_step = first_needed
        self._next_check = self._steps + self._reseed_after // 10
