"""The episodes under way in training: their scores, and what it takes to replay them."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx.config.environments import EnvConfig, family_of
from rlx.envs.call_log import BEFORE_OPENING, MOST_CALLS
from rlx.envs.checking import check_finite, check_step
from rlx.envs.journal import Journal
from rlx.envs.vector.backend import Backend
from rlx.envs.vector.base import Call, End, Observation, Step, arrays, row, set_row, stack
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
            earlier_calls=self._calls_for_new_worker,
            on_replacement=on_replacement,
        )
        self.with_infos = False
        self._has_states = True  # until the environments say otherwise
        self._states: list[bytes | None] = [None] * count
        self._marks_of_states = [0] * count
        self._scores = np.zeros(count)
        self.steps = 0  # of all environments at once, not counting a replay
        self._began_at = [0] * count
        self._observations: Observation = None

    def reset(self) -> Observation:
        """Start a new episode, with a new seed, in every environment."""
        envs = range(self.pool.count)
        first = self.pool.reset({env: self.journal.fresh_seed(env) for env in envs})
        self._observations = stack([first[env] for env in envs], self.pool.observation_space)
        for env in envs:
            self._begin(env)
        check_finite(self._observations, "observation")
        return self._observations

    def step(self, actions: np.ndarray) -> tuple[Step, list[Episode]]:
        """Step all environments, and return the result with the episodes that ended."""
        step = self.pool.step(self.journal.append(actions), self.journal.reseeds, self.with_infos)
        check_step(step)
        self._scores += step.scores
        self.steps += 1
        episodes = self._note_ends(step.ends) if step.ends else []
        self._observations = step.observations
        return step, episodes

    def call(self, envs: Sequence[int], call: Call) -> list[Any]:
        """Do something to some of the environments, and note it for a replay."""
        answers = self.pool.call(envs, call)
        self.journal.calls.add(self.journal.steps, envs, call)
        return answers

    def state_dict(self) -> dict[str, Any]:
        """All that it takes to bring new environments to this point."""
        if self._has_states:
            self._states = self.pool.call(range(self.pool.count), Call("state"))
            self._has_states = any(self._states)
            self._marks_of_states = self.journal.calls.seed_marks()
        return {
            "journal": self.journal.state_dict(),
            "fingerprint": self._fingerprint(),
            "calls": self.journal.calls.state_dict(),
            "states": self._states,
        }

    def load_state_dict(
        self, state: dict[str, Any], on_first_reset: Callable[[], None] = lambda: None
    ) -> bool:
        """Replay the episodes, and say whether that led to the same point. If not, call `reset`.

        `on_first_reset` is called where training called it: right after the first reset.
        """
        self.journal.load_state_dict(state["journal"])
        if not self.journal.can_replay():
            self.restore_changes(state, on_first_reset)
            return False
        self._load_changes(state)
        self._reset_some(dict(enumerate(self.journal.seeds)))
        on_first_reset()
        self._replay()
        return bool(self._fingerprint() == state["fingerprint"])

    def restore_changes(self, state: dict[str, Any], on_first_reset: Callable[[], None]) -> None:
        """Repeat what was done to the environments, but not their episodes. Then call `reset`."""
        self._load_changes(state)
        envs = range(self.pool.count)
        self._reset_some(dict.fromkeys(envs, 0))
        on_first_reset()
        for env in envs:
            self._restore_up_to_seed(env)
        for calls in self.journal.calls.since_seeds().values():
            for env, call in calls:
                self.pool.call([env], call)

    def gap_in_calls(self) -> str | None:
        """Why the changes that users' code made to the environments cannot all be made again."""
        if self.journal.calls.has_forgotten(only_since_seeds=all(self._states)):
            return (
                f"only the last {MOST_CALLS:,} calls on the environments were kept; with "
                "state_dict and load_state_dict, an environment needs no older ones"
            )
        return self.journal.calls.gap

    def _load_changes(self, state: dict[str, Any]) -> None:
        if "calls" in state:
            self.journal.calls.load_state_dict(state["calls"])
            states = state["states"]
            self._states = [states[env % len(states)] for env in range(self.pool.count)]
            self._marks_of_states = self.journal.calls.seed_marks()

    def _replay(self) -> None:
        calls = self.journal.calls.since_seeds()
        is_changed = bool(self.journal.calls) or any(self._states)
        for position, (step, seeds, actions) in enumerate(self.journal.replay()):
            if position == 0:
                # Actions from other states could be illegal in those whose seed is yet to come.
                waiting = [env for env in range(self.pool.count) if env not in seeds]
                self.pool.call(waiting, Call("pause"))
            # The first reset has done for the oldest seeds, unless anything came before them.
            if seeds and (position > 0 or (step > 0 and is_changed)):
                for env in seeds:
                    self._restore_up_to_seed(env)
                self._reset_some(seeds)
            for env, call in calls.get(step, []):
                self.pool.call([env], call)
            if actions is not None:
                self._replay_step(actions)

    def _restore_up_to_seed(self, env: int) -> None:
        for call in self.journal.calls.before_seed(env) + self._state_loading(env):
            self.pool.call([env], call)

    def _calls_for_new_worker(self, env: int) -> list[Call]:
        before, since = self.journal.calls.all_for(env, self._marks_of_states[env])
        return before + self._state_loading(env) + since

    def _state_loading(self, env: int) -> list[Call]:
        # A new environment has the state of the first seed, which would undo the opening calls.
        state, is_first = self._states[env], self._marks_of_states[env] == BEFORE_OPENING
        return [Call("load_state", arguments=(state,))] if state and not is_first else []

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
