"""The episodes under way in training: their scores, and what it takes to replay them."""

import logging
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx.config.environments import EnvConfig, family_of
from rlx.envs.call_log import MOST_CALLS
from rlx.envs.checks.finite import check_finite, check_step
from rlx.envs.journal import Journal
from rlx.envs.seeds import training_seed
from rlx.envs.vector.backend import Backend
from rlx.envs.vector.base import (
    Call,
    End,
    EnvSnapshot,
    Observation,
    Step,
    arrays,
    row,
    set_row,
    stack,
)
from rlx.envs.vector.pool import EnvPool
from rlx.system.user_code import edited_sources

_PROGRESS_SECONDS = 3.0

log = logging.getLogger(__name__)


class Episode(NamedTuple):
    """A whole episode's raw return and length, and its `env.info_keys` and `env.info_sums`."""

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
            seed=training_seed(seed, rank * count),
            fresh_seed=self.journal.fresh_seed,
            earlier_calls=self._calls_for_new_worker,
            on_replacement=on_replacement,
        )
        self.with_infos = False
        self._snapshots = [EnvSnapshot()] * count
        self._has_snapshots = True  # until the environments say otherwise
        self._calls_at_snapshot = 0
        self.lost_attributes: list[str] = []  # of users' classes, which a replay left different
        self._scores = np.zeros(count)
        self.steps = 0  # of all environments at once, not counting a replay
        self._began_at = [0] * count
        self._observations: Observation = None
        self._last_states: tuple[dict[str, Any], bytes | None] | None = None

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
        self._scores = self._scores + step.scores  # NumPy is slow in place on one number.
        self.steps += 1
        episodes = self._note_ends(step.ends) if step.ends else []
        self._observations = step.observations
        return step, episodes

    def call(self, envs: Sequence[int], call: Call) -> list[Any]:
        """Do something to some of the environments, and note it for a replay."""
        answers = self.pool.call(envs, call)
        self.journal.calls.add(self.journal.steps, envs, call)
        return answers

    def env_state(self) -> bytes | None:
        """The state of the first environment and its wrappers, which goes with the policy."""
        if self._last_states:
            return self._last_states[1]
        return self.pool.call([0], Call("state"))[0] if self._has_snapshots else None

    def close_early(self) -> None:
        """Close the environments for good, and keep their state for the checkpoints to come."""
        self._last_states = self.state_dict(), self.env_state()
        self.pool.close()

    def load_env_state(self, state: bytes | None, *, only_wrappers: bool = False) -> None:
        """Give every environment the state that `env_state` gave."""
        if state:
            call = Call("load_state", "", (state,), {"only_wrappers": only_wrappers})
            self.pool.call(range(self.pool.count), call)

    def state_dict(self) -> dict[str, Any]:
        """All that it takes to bring new environments to this point."""
        if self._last_states:
            return self._last_states[0]
        self._snapshots, self._calls_at_snapshot = self._take_snapshots(), self.journal.calls.mark
        return {
            "journal": self.journal.state_dict(),
            "fingerprint": self._fingerprint(),
            "calls": self.journal.calls.state_dict(),
            "snapshots": [each._asdict() for each in self._snapshots],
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
        for env, saved in enumerate(self._snapshots):
            if self.journal.calls.is_first_seed(env):
                self._send(env, _loading(saved.state_at_seed))
        self._reset_some(dict(enumerate(self.journal.seeds)))
        on_first_reset()
        is_whole = self._replay()
        pairs = list(zip(self._snapshots, self._take_snapshots(), strict=True))
        # A replay that was cut short differs in all that its missing steps would have changed.
        compared = [
            (saved, saved.attributes, now.attributes)
            if is_whole
            else (saved, saved.attributes_at_seed, now.attributes_at_seed)
            for saved, now in pairs
        ]
        self.lost_attributes = sorted(
            {
                name
                for saved, then, now in compared
                for name in saved.changed_attributes
                if now.get(name) != then.get(name)
            }
        )
        same_history = all(saved.history in (None, now.history) for saved, now in pairs)
        if is_whole and same_history and self._fingerprint() == state["fingerprint"]:
            return True
        for env, saved in enumerate(self._snapshots):
            self._send(env, _loading(saved.state))
        return False

    def restore_changes(self, state: dict[str, Any], on_first_reset: Callable[[], None]) -> None:
        """Repeat what was done to the environments, but not their episodes. Then call `reset`."""
        self._load_changes(state)
        self._reset_some(dict.fromkeys(range(self.pool.count), 0))
        on_first_reset()
        for env, saved in enumerate(self._snapshots):
            self._send(env, self.journal.calls.later_calls(env) + _loading(saved.state))

    def edited_sources(self) -> list[str]:
        """A sentence for each source of the environment that has changed since the checkpoint."""
        return edited_sources(self._snapshots[0].sources, self._take_snapshots()[0].sources)

    def inexact_reasons(self) -> list[str]:
        """Why the environments that were just replayed may not go on as they would have."""
        calls, saved, now = self.journal.calls, self._snapshots, self._take_snapshots()[0]
        reasons = []
        if now.state and not saved[0].state and self.journal.has_reseeded:
            reasons.append("the checkpoint has no state for the environment or its wrappers")
        if calls.has_forgotten(only_since_seeds=all(each.state for each in saved)):
            reasons.append(
                f"only the last {MOST_CALLS:,} calls on the environments were kept; with "
                "state_dict and load_state_dict, an environment needs no older ones"
            )
        return [*reasons, calls.gap] if calls.gap else reasons

    def _take_snapshots(self) -> list[EnvSnapshot]:
        found = [None] * self.pool.count
        if self._has_snapshots:
            found = self.pool.call(range(self.pool.count), Call("snapshot"))
            self._has_snapshots = any(found)
        return [each or EnvSnapshot() for each in found]

    def _load_changes(self, state: dict[str, Any]) -> None:
        if "calls" in state:
            self.journal.calls.load_state_dict(state["calls"])
        saved = [EnvSnapshot(**each) for each in state.get("snapshots", [{}])]
        self._snapshots = [saved[env % len(saved)] for env in range(self.pool.count)]
        self._calls_at_snapshot = self.journal.calls.mark

    def _replay(self) -> bool:
        """Repeat the seeds, calls and actions. Returns False if a difference ended the actions."""
        log_of_calls, total = self.journal.calls, self.journal.replay_length
        calls = log_of_calls.since_seeds()
        is_changed = bool(log_of_calls) or any(each.state for each in self._snapshots)
        log.info("Replaying up to %s steps in each environment (env.replay).", f"{total:,}")
        next_line = time.monotonic() + _PROGRESS_SECONDS
        trails: dict[int, np.ndarray] = {}  # of the environments whose seed has come
        is_same = True
        for position, (step, seeds, actions) in enumerate(self.journal.replay()):
            trails |= {
                env: np.frombuffer(trail, np.uint32)
                for env in seeds
                if (trail := self._snapshots[env].trail)
            }
            if position == 0:
                # Actions from other states could be illegal in those whose seed is yet to come.
                waiting = [env for env in range(self.pool.count) if env not in seeds]
                self.pool.call(waiting, Call("pause"))
                # The first reset has done for the others, unless anything came before their seed.
                seeds = {
                    env: seed
                    for env, seed in seeds.items()
                    if is_changed and not log_of_calls.is_first_seed(env)
                }
            for env in seeds:
                loading = _loading(self._snapshots[env].state_at_seed)
                self._send(env, log_of_calls.before_seed(env) + loading)
            if seeds:
                self._reset_some(seeds)
            for env, call in calls.get(step, []):
                self.pool.call([env], call)
            # An environment that differs may be reading the outside world, and acting on it.
            is_same = is_same and self._follows(trails)
            if is_same and actions is not None:
                self._replay_step(actions)
            if is_same and time.monotonic() > next_line:
                next_line = time.monotonic() + _PROGRESS_SECONDS
                log.info("Replayed %s of %s steps.", f"{min(position + 1, total):,}", f"{total:,}")
        return is_same

    def _follows(self, trails: dict[int, np.ndarray]) -> bool:
        """Whether these environments have so far returned what they did the first time."""
        found = self.pool.call(list(trails), Call("history")) if trails else []
        return all(
            each is None or (each[0] <= len(trail) and trail[each[0] - 1] == each[1])
            for trail, each in zip(trails.values(), found, strict=True)
        )

    def _send(self, env: int, calls: list[Call]) -> None:
        for call in calls:
            self.pool.call([env], call)

    def _calls_for_new_worker(self, env: int) -> list[Call]:
        before, since = self.journal.calls.all_for(env, self._calls_at_snapshot)
        return before + _loading(self._snapshots[env].state) + since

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


def _loading(state: bytes | None) -> list[Call]:
    return [Call("load_state", arguments=(state,))] if state else []
