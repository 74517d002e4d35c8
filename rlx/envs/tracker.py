"""The episodes under way in training: their scores, and what it takes to replay them."""

import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlx.config.environments import EnvConfig, family_of
from rlx.envs.checking import check_finite, check_step
from rlx.envs.journal import Journal
from rlx.envs.vector.backend import Backend
from rlx.envs.vector.base import End, Observation, Step, arrays, row, set_row, stack
from rlx.envs.vector.pool import EnvPool


class Episode(NamedTuple):
    """A whole episode's raw return and length, and its values of `env.info_keys`."""

    env: int
    score: float
    length: int
    extras: tuple[Any, ...]


class EpisodeTracker:
    """Steps a pool of environments, scores their episodes and keeps their journal."""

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
        self.journal = Journal(count, family_of(config).reseed_after, seed, rank, ranks)
        self.pool = EnvPool(
            config,
            count,
            backend,
            seed=seed + rank * count,
            fresh_seed=self.journal.fresh_seed,
            on_replacement=on_replacement,
        )
        self._scores = np.zeros(count)
        self.steps = 0  # of all environments at once, not counting a replay
        self._began_at = [0] * count
        self._observations: Observation = None

    def reset(self) -> Observation:
        envs = range(self.pool.count)
        first = self.pool.reset({env: self.journal.fresh_seed(env) for env in envs})
        self._observations = stack([first[env] for env in envs], self.pool.observation_space)
        for env in envs:
            self._begin(env)
        check_finite(self._observations, "observation")
        return self._observations

    def step(self, actions: np.ndarray) -> tuple[Step, list[Episode]]:
        step = self.pool.step(self.journal.append(actions), self.journal.reseeds)
        check_step(step)
        self._scores += step.scores
        self.steps += 1
        episodes = self._note_ends(step.ends) if step.ends else []
        self._observations = step.observations
        return step, episodes

    def state_dict(self) -> dict[str, Any]:
        return {"journal": self.journal.state_dict(), "fingerprint": self._fingerprint()}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Replay the episodes, and say whether that led to the same point. If not, call `reset`."""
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
                # Valuing the last good observation makes the failure cost the agent nothing.
                ends[position] = end._replace(final_observation=row(self._observations, env))
            elif end.game_over:
                length = self.steps - self._began_at[env]
                episodes.append(Episode(env, float(self._scores[env]), length, end.extras))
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
        self._scores += step.scores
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
        parts = [*arrays(self._observations), self._scores, lengths]
        return [zlib.crc32(part.tobytes()) for part in parts]
