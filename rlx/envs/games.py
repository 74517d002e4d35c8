"""The games being played in training: their scores, their soundness and their state."""

import zlib
from array import array
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlx.config.environments import AtariConfig, EnvConfig
from rlx.envs.backend import Backend
from rlx.envs.batch import End, Observation, Step, arrays, row, set_row, stack
from rlx.envs.journal import Journal
from rlx.envs.pool import EnvPool
from rlx.envs.tally import require_finite, tally, try_tally

# A seeded reset reloads an Atari ROM, which costs as much as 500 steps.
_RESEED_AFTER_ATARI = 20_000
_RESEED_AFTER = 1_000


class Episode(NamedTuple):
    env: int
    score: float
    length: int
    extras: tuple[Any, ...]


class Games:
    def __init__(
        self,
        config: EnvConfig,
        count: int,
        backend: Backend,
        *,
        seed: int,
        rank: int = 0,
        ranks: int = 1,
        on_replacement: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.config = config
        reseed_after = _RESEED_AFTER_ATARI if isinstance(config, AtariConfig) else _RESEED_AFTER
        self.journal = Journal(count, reseed_after, seed, rank, ranks)
        self.pool = EnvPool(
            config,
            count,
            backend,
            seed=seed + rank * count,
            fresh_seed=self.journal.fresh_seed,
            on_replacement=on_replacement,
        )
        self._scores = array("d", [0.0] * count)
        self.steps = 0  # of all environments at once, not counting a replay
        self._began_at = [0] * count
        self._observations: Observation = None

    def reset(self) -> Observation:
        envs = range(self.pool.count)
        first = self.pool.reset({env: self.journal.fresh_seed(env) for env in envs})
        self._observations = stack([first[env] for env in envs], self.pool.observation_space)
        for env in envs:
            self._begin(env)
        require_finite(self._observations, "observation")
        return self._observations

    def step(self, actions: np.ndarray) -> tuple[Step, list[Episode]]:
        step = self.pool.step(self.journal.record(actions), self.journal.reseeds)
        if not try_tally(step, self._scores):
            tally(step, self._scores)
        self.steps += 1
        episodes = self._note_ends(step.ends) if step.ends else []
        self._observations = step.observations
        return step, episodes

    def state_dict(self) -> dict[str, Any]:
        return {"journal": self.journal.state_dict(), "fingerprint": self._fingerprint()}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Replay the games, and say whether that led to the same point. If not, call `reset`."""
        self.journal.load_state_dict(state["journal"])
        if not self.journal.can_replay():
            return False
        for actions, seeds in self.journal.replay():
            if actions is not None:
                self._replay_step(actions)
            if seeds:
                self._reset_some(seeds)
        return bool(self._fingerprint() == state["fingerprint"])

    def _note_ends(self, ends: list[End]) -> list[Episode]:
        episodes = []
        for position, end in enumerate(ends):
            env = end.env
            if end.broken:
                # Valuing the last sound observation makes the failure cost the agent nothing.
                ends[position] = end._replace(final_observation=row(self._observations, env))
            elif end.game_over:
                length = self.steps - self._began_at[env]
                episodes.append(Episode(env, self._scores[env], length, end.extras))
            if end.game_over:
                self.journal.game_over(env)
                self._begin(env)
        return episodes

    def _begin(self, env: int) -> None:
        self._scores[env], self._began_at[env] = 0.0, self.steps

    def _replay_step(self, actions: np.ndarray) -> None:
        """Unchecked, since the environments whose turn has not come play at random."""
        step = self.pool.step(actions, {})
        self._observations = step.observations
        self._scores = array("d", np.add(self._scores, step.scores))
        self._began_at = [began_at - 1 for began_at in self._began_at]
        for end in step.ends:
            if end.game_over:
                self._begin(end.env)

    def _reset_some(self, seeds: dict[int, int]) -> None:
        first = self.pool.reset(seeds)
        if self._observations is None:
            self._observations = stack(list(first.values()), self.pool.observation_space)
        for env, observation in first.items():
            set_row(self._observations, env, observation)
            self._begin(env)

    def _fingerprint(self) -> list[int]:
        lengths = self.steps - np.array(self._began_at, dtype=np.int64)
        parts = [*arrays(self._observations), np.array(self._scores), lengths]
        return [zlib.crc32(part.tobytes()) for part in parts]
