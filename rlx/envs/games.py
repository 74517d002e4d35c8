"""The games being played in training: their scores, their soundness and their state."""

import math
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlx.config.environments import AtariConfig, EnvConfig
from rlx.envs.backend import Backend
from rlx.envs.batch import Observation, Step, arrays, row, set_row, stack
from rlx.envs.journal import Journal
from rlx.envs.pool import EnvPool
from rlx.errors import RunError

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
        self._scores = np.zeros(count)
        self._steps = 0
        self._began_at = [0] * count
        self._observations: Observation = None

    def reset(self) -> Observation:
        envs = range(self.pool.count)
        first = self.pool.reset({env: self.journal.fresh_seed(env) for env in envs})
        self._observations = stack([first[env] for env in envs], self.pool.observation_space)
        self._scores[:], self._began_at = 0, [self._steps] * len(envs)
        _require_finite(self._observations, "observation")
        return self._observations

    def step(self, actions: np.ndarray) -> tuple[Step, list[Episode]]:
        step = self.pool.step(self.journal.record(actions), self.journal.reseeds)
        _require_finite(step.observations, "observation")
        _require_finite(step.rewards, "reward")
        if step.scores is not step.rewards:
            _require_finite(step.scores, "reward")
        for position, end in enumerate(step.ends):
            if end.broken:
                # Valuing the last sound observation makes the failure cost the agent nothing.
                last = row(self._observations, end.env)
                step.ends[position] = end._replace(final_observation=last)
            else:
                _require_finite(end.final_observation, "observation", end.env)
            if end.game_over:
                self.journal.game_over(end.env)
        return step, self._count(step)

    def state_dict(self) -> dict[str, Any]:
        return {"journal": self.journal.state_dict(), "fingerprint": self._fingerprint()}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Replay the games, and say whether that led to the same point. If not, call `reset`."""
        self.journal.load_state_dict(state["journal"])
        if not self.journal.can_replay():
            return False
        for actions, seeds in self.journal.replay():
            if actions is not None:
                self._count(self.pool.step(actions, {}))
            if seeds:
                self._reset_some(seeds)
        return bool(self._fingerprint() == state["fingerprint"])

    def _reset_some(self, seeds: dict[int, int]) -> None:
        first = self.pool.reset(seeds)
        if self._observations is None:
            self._observations = stack(list(first.values()), self.pool.observation_space)
        for env, observation in first.items():
            set_row(self._observations, env, observation)
            self._scores[env], self._began_at[env] = 0, self._steps

    def _count(self, step: Step) -> list[Episode]:
        self._observations = step.observations
        self._scores += step.scores
        self._steps += 1
        episodes = []
        for end in step.ends:
            if end.game_over:
                if not end.broken:
                    score, length = (
                        float(self._scores[end.env]),
                        self._steps - self._began_at[end.env],
                    )
                    episodes.append(Episode(end.env, score, length, end.extras))
                self._scores[end.env], self._began_at[end.env] = 0, self._steps
        return episodes

    def _fingerprint(self) -> list[int]:
        lengths = self._steps - np.array(self._began_at, dtype=np.int64)
        parts = [*arrays(self._observations), self._scores, lengths]
        return [zlib.crc32(part.tobytes()) for part in parts]


def _require_finite(values: Observation, what: str, env: int | None = None) -> None:
    for array in arrays(values):
        # One product is several times quicker than testing each value, but may overflow.
        if array.dtype.kind != "f" or math.isfinite(np.vdot(array, array)):
            continue
        for place in np.argwhere(~np.isfinite(np.atleast_1d(array))):
            value = np.atleast_1d(array)[tuple(place)]
            raise RunError(
                f"Environment {place[0] if env is None else env} returned a NaN or infinite "
                f"{what} ({value}). Nothing was learnt from it. Mend the environment, then resume."
            )
