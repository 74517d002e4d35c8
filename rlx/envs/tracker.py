"""The episodes under way in training: their scores, and their replay at a resume."""

import itertools
import logging
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx.config.environments import EnvConfig, family_of
from rlx.envs.journal import MAX_CALLS, READ_ONLY_METHODS, EnvCall, Journal
from rlx.envs.seeding import training_seed
from rlx.envs.state import pickled_attributes
from rlx.envs.vector.base import (
    EndedEpisodes,
    EnvSnapshot,
    Observation,
    Step,
    arrays_in,
    check_finite,
    check_step,
    set_rows,
    take_rows,
)
from rlx.envs.vector.pool import Backend, EnvPool
from rlx.system.user_code import edited_sources

_PROGRESS_SECONDS = 3.0

log = logging.getLogger(__name__)


class Episode(NamedTuple):
    """A whole episode: its copy, raw return and length, and its `env.info_columns`."""

    env: int
    score: float
    length: int
    extras: tuple[Any, ...]


class EpisodeTracker:
    """Steps the training environments, scores their episodes and keeps their journal.

    `on_replacement` gets a description of each worker that failed and was replaced.
    """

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
        self.with_infos = False  # whether steps carry each environment's own `info`
        self.steps = 0  # calls of `step`, which a replay does not add to
        self.reset_steps = 0  # how many of the copies' steps in those calls were only a reset
        self.observations: Observation = None
        # The copies that spent the last step on a reset, and those that will so spend the next.
        self.just_reset: np.ndarray | None = None
        self.awaiting_reset: np.ndarray | None = None
        self.lost_attributes: list[str] = []  # of the user's classes, which a replay left different
        self._journal = self._make_journal(count, seed, rank, ranks)
        self._calls = self._journal.calls
        self._scores = np.zeros(count)
        self._started_at = np.zeros(count, dtype=np.int64)  # `steps` at the start of each game
        # From the last checkpoint that was saved or loaded.
        self._snapshots, self._calls_at_snapshot = [EnvSnapshot()] * count, 0
        self._has_snapshots = True  # until the environments turn out to have nothing to save
        self._state_at_close: tuple[dict[str, Any], bytes | None] | None = None
        self._first_seed = training_seed(seed, rank * count)
        self.envs = EnvPool(
            config,
            count,
            backend,
            seed=self._first_seed,
            restore=self._restore_replaced,
            on_replacement=on_replacement,
        )

    @property
    def backend(self) -> Backend:
        """Where the environments run. It differs from the request if each needs its own process."""
        return self.envs.backend

    @property
    def agent_steps(self) -> int:
        """The steps that all copies together have taken in `step`, without their reset steps."""
        return self.steps * self.envs.num_envs - self.reset_steps

    def reset(self) -> Observation:
        """Start a new game with a new seed in every environment."""
        indices = self.envs.indices
        self.observations = self.envs.reset(indices, [*map(self._journal.fresh_seed, indices)])
        self._start_games(indices)
        self.awaiting_reset = None
        check_finite(self.observations, "observation")
        return self.observations

    def step(self, actions: np.ndarray) -> tuple[Step, list[Episode]]:
        """Step all environments. Return the result, and the whole episodes that ended with it."""
        journal = self._journal
        step = self.envs.step(journal.record_actions(actions), journal.reseeds, self.with_infos)
        check_step(step)
        self._scores = self._scores + step.scores  # with one copy, this is faster than +=
        self.steps += 1
        self.just_reset, self.awaiting_reset = self.awaiting_reset, step.awaiting_reset
        if self.just_reset is not None:
            self.reset_steps += len(self.just_reset)
            self._start_games(self.just_reset)
        episodes = self._end_episodes(step.ended, step.failed) if step.ended else []
        self.observations = step.observations
        return step, episodes

    def call(
        self, indices: Sequence[int], call: EnvCall, *, may_only_read: bool = False
    ) -> list[Any]:
        """Make a call of user code on some environments, and record it for a replay.

        A callback that reads at every step would push the calls that matter out of the log. So once
        the log is crowded, a call that `may_only_read` is left out if it returns something and
        changes no attribute.
        """
        if call.name in READ_ONLY_METHODS:
            return call.apply(self.envs, indices)
        gym_envs = self.envs.gym_envs() if may_only_read and self._calls.is_crowded else None
        watched = [gym_envs[index] for index in indices] if gym_envs else []
        before = [*map(pickled_attributes, watched)]
        results = call.apply(self.envs, indices)
        is_unchanged = watched and before == [*map(pickled_attributes, watched)]
        if not is_unchanged or all(result is None for result in results):
            self._calls.record(self._journal.steps, indices, call)
        return results

    def record_unrepeatable_edit(self, reason: str) -> None:
        """Record that user code changed an environment in a way that a resume cannot repeat."""
        self._calls.record_gap(reason)

    def end_startup(self) -> None:
        """Record that `on_training_start` has returned. A checkpoint keeps all later calls."""
        self._calls.in_startup = False

    def skip_seeds(self, count: int) -> None:
        """Skip `count` seeds, to get past those that an earlier start has used."""
        self._journal.skip_seeds(count)

    def use_fast_rng_swap(self) -> None:
        """Declare that the agent draws nothing from `random`, and no normals from `np.random`."""
        self.envs.use_fast_rng_swap()

    def close(self) -> None:
        """Close the environments."""
        self.envs.close()

    def close_early(self) -> None:
        """Close the environments, and keep their state for the checkpoints that are yet to come."""
        self._state_at_close = self.state_dict(), self.env_state()
        self.close()

    def _make_journal(self, count: int, seed: int, rank: int, ranks: int) -> Journal:
        return Journal(count, family_of(self.config).reseed_after, seed, rank, ranks)

    def _end_episodes(self, ended: EndedEpisodes, failed: tuple[int, ...]) -> list[Episode]:
        if failed:
            # Bootstrapping from the last good observation makes a failure cost the agent nothing.
            last_good = take_rows(self.observations, list(failed))
            set_rows(ended.final_observations, ended.indices.searchsorted(failed), last_good)
        game_over = ended.game_over.tolist()
        indices = ended.indices if all(game_over) else ended.indices[ended.game_over]
        copies, lengths = indices.tolist(), self.steps - self._started_at[indices]
        extras = itertools.compress(ended.extras, game_over)
        episodes = map(Episode, copies, self._scores[indices].tolist(), lengths.tolist(), extras)
        self._journal.record_new_games(copies)
        self._start_games(indices)
        return [one for one in episodes if one.env not in failed] if failed else list(episodes)

    def _start_games(self, indices: Sequence[int] | np.ndarray) -> None:
        self._scores[indices], self._started_at[indices] = 0.0, self.steps

    def _restore_replaced(self, indices: range) -> Observation:
        """Give a new worker's copies their earlier calls and state, and start new games in them.

        Without the calls, a copy would lose its place in a curriculum.
        """
        for index in indices:
            state = self._snapshots[index].state
            before = self._calls.startup_calls(index)
            before += self._calls.between(index, stop=self._calls_at_snapshot)
            since = self._calls.between(index, start=self._calls_at_snapshot)
            if before or state or since:
                self.envs.reset([index], [self._first_seed])
                self._repeat(index, before, state)
                self._repeat(index, since)
        return self.envs.reset(indices, [*map(self._journal.fresh_seed, indices)])

    # Saving and resuming.

    def env_state(self) -> bytes | None:
        """Return the state of the first environment and its wrappers, to save with the policy."""
        if self._state_at_close:
            return self._state_at_close[1]
        return self.envs.save_state([0])[0] if self._has_snapshots else None

    def load_env_state(self, state: bytes | None, *, only_wrappers: bool = False) -> None:
        """Load what `env_state` returned into every environment."""
        if state:
            self.envs.load_state(self.envs.indices, state, only_wrappers=only_wrappers)

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume needs in order to bring new environments to this point."""
        if self._state_at_close:
            return self._state_at_close[0]
        self._snapshots, self._calls_at_snapshot = self._take_snapshots(), self._calls.next_number
        return {
            "journal": self._journal.state_dict(),
            "fingerprint": self._fingerprint(),
            "calls": self._calls.state_dict(),
            "snapshots": [snapshot._asdict() for snapshot in self._snapshots],
        }

    def load_state_dict(
        self, state: dict[str, Any], on_first_reset: Callable[[], None] = lambda: None
    ) -> bool:
        """Replay the episodes. Return True if that led to the saved point; otherwise call `reset`.

        `on_first_reset` is called where the original run called it: right after the first reset.
        """
        self._journal.load_state_dict(state["journal"])
        if not self._journal.can_replay():
            self.restore_changes(state, on_first_reset)
            return False
        self._load_calls_and_snapshots(state)
        for index, saved in enumerate(self._snapshots):
            if self._calls.was_seeded_before_startup(index):
                self._repeat(index, [], saved.state_at_seed)
        self._reset_with(dict(enumerate(self._journal.seeds)))
        on_first_reset()
        is_complete = self._replay()

        pairs = list(zip(self._snapshots, self._take_snapshots(), strict=True))
        self.lost_attributes = _lost_attributes(pairs, is_complete)
        is_same_history = all(saved.history in (None, now.history) for saved, now in pairs)
        if is_complete and is_same_history and self._fingerprint() == state["fingerprint"]:
            return True
        for index, saved in enumerate(self._snapshots):
            self._repeat(index, [], saved.state)
        return False

    def restore_changes(
        self,
        state: dict[str, Any],
        on_first_reset: Callable[[], None],
        edit_states: Callable[[list[bytes | None]], list[bytes | None]] = lambda states: states,
    ) -> None:
        """Repeat the calls and load the saved states, but replay no episode. Then call `reset`.

        A fork uses `edit_states` to keep the saved states from undoing its new settings.
        """
        self._load_calls_and_snapshots(state)
        states = edit_states([saved.state for saved in self._snapshots])
        self._snapshots = [
            saved._replace(state=edited)
            for saved, edited in zip(self._snapshots, states, strict=True)
        ]
        self._reset_with(dict.fromkeys(self.envs.indices, 0))
        on_first_reset()
        for index, saved in enumerate(self._snapshots):
            self._repeat(index, self._calls.between(index), saved.state)

    def edited_sources(self) -> list[str]:
        """Return a sentence for each module of the environment edited since the checkpoint."""
        return edited_sources(self._snapshots[0].sources, self._take_snapshots()[0].sources)

    def inexact_reasons(self) -> list[str]:
        """Return the reasons why a resume may be inexact, although its replay has succeeded."""
        saved, now = self._snapshots, self._take_snapshots()
        reasons = []
        if now[0].state and not saved[0].state and self._journal.has_reseeded:
            reasons.append("the checkpoint has no state for the environment or its wrappers")
        if self._calls.has_dropped_calls(only_since_seeds=all(one.state for one in saved)):
            reasons.append(
                f"only the last {MAX_CALLS:,} calls on the environments were kept; with "
                "state_dict and load_state_dict, an environment needs no older ones"
            )
        if self._calls.gap:
            reasons.append(self._calls.gap)
        return reasons

    def _take_snapshots(self) -> list[EnvSnapshot]:
        if not self._has_snapshots:
            return [EnvSnapshot()] * self.envs.num_envs
        snapshots = self.envs.snapshot(self.envs.indices)
        self._has_snapshots = any(snapshot != EnvSnapshot() for snapshot in snapshots)
        return snapshots

    def _fingerprint(self) -> list[int]:
        parts = [*arrays_in(self.observations), self._scores, self.steps - self._started_at]
        return [zlib.crc32(part.tobytes()) for part in parts]

    def _load_calls_and_snapshots(self, state: dict[str, Any]) -> None:
        self._calls.load_state_dict(state["calls"])
        saved = [EnvSnapshot(**fields) for fields in state["snapshots"]]
        # A fork may have more copies than its parent.
        self._snapshots = [saved[index % len(saved)] for index in self.envs.indices]
        self._calls_at_snapshot = self._calls.next_number

    def _replay(self) -> bool:
        """Repeat the seeds, calls and actions. Return False if a difference stopped the actions."""
        calls, total = self._calls.since_seeds(), self._journal.replay_length
        log.info("Replaying up to %s steps in each environment (env.replay).", f"{total:,}")
        next_report = time.monotonic() + _PROGRESS_SECONDS
        trails: dict[int, np.ndarray] = {}  # of the copies that have had their seed
        is_same = True
        for position, (step, seeds, actions) in enumerate(self._journal.replay()):
            for index, saved in self._snapshots_of(seeds):
                if saved.trail:
                    trails[index] = np.frombuffer(saved.trail, np.uint32)
            if position == 0:
                # A copy whose seed comes later is in another state, where an action may be illegal.
                self.envs.pause([index for index in self.envs.indices if index not in seeds])
                seeds = self._seeds_to_repeat(seeds)
            for index, saved in self._snapshots_of(seeds):
                self._repeat(index, self._calls.before_seed(index), saved.state_at_seed)
            if seeds:
                self._reset_with(seeds)
            for index, call in calls.get(step, []):
                call.apply(self.envs, [index])
            # An environment that differs may be reading the outside world, and acting on it.
            is_same = is_same and self._follows(trails)
            if is_same and actions is not None:
                self._replay_step(actions)
            if is_same and time.monotonic() > next_report:
                next_report = time.monotonic() + _PROGRESS_SECONDS
                log.info("Replayed %s of %s steps.", f"{min(position + 1, total):,}", f"{total:,}")
        return is_same

    def _snapshots_of(self, indices: Iterable[int]) -> list[tuple[int, EnvSnapshot]]:
        """Return those of some copies' snapshots that exist. A batched simulator has only one."""
        return [(at, self._snapshots[at]) for at in indices if at < len(self._snapshots)]

    def _seeds_to_repeat(self, seeds: dict[int, int]) -> dict[int, int]:
        """Return those of a replay's first seeds that must be applied again.

        `load_state_dict` has reset every copy with its seed. That is enough, unless calls or a
        saved state have to come before the seed.
        """
        if not (self._calls or any(saved.state for saved in self._snapshots)):
            return {}
        is_first = self._calls.was_seeded_before_startup
        return {index: seed for index, seed in seeds.items() if not is_first(index)}

    def _follows(self, trails: dict[int, np.ndarray]) -> bool:
        """Return whether these copies have so far returned what they did in the original run."""
        ends = self.envs.trail_end(list(trails)) if trails else []
        for trail, end in zip(trails.values(), ends, strict=True):
            if end is not None:
                length, checksum = end
                if length > len(trail) or trail[length - 1] != checksum:
                    return False
        return True

    def _replay_step(self, actions: np.ndarray) -> None:
        step = self.envs.step(actions)
        self.observations = step.observations
        self._scores += step.scores
        self._started_at -= 1  # the games grow longer, while `steps` stands still
        if self.awaiting_reset is not None:
            self._start_games(self.awaiting_reset)
        self.awaiting_reset = step.awaiting_reset
        if step.ended:
            self._start_games(step.game_over)

    def _reset_with(self, seeds: Mapping[int, int]) -> None:
        indices = list(seeds)
        first = self.envs.reset(indices, list(seeds.values()))
        if self.observations is None:
            self.observations = first
        else:
            set_rows(self.observations, indices, first)
        self._start_games(indices)

    def _repeat(self, index: int, calls: Iterable[EnvCall], state: bytes | None = None) -> None:
        """Make some calls on a copy again, and then load a saved state into it."""
        for call in calls:
            call.apply(self.envs, [index])
        if state:
            self.envs.load_state([index], state)


def can_verify_replay(state: dict[str, Any]) -> bool:
    """Return whether a replay of a tracker's `state_dict` can be verified step by step.

    A library's environment needs no trail, and has None. An empty trail marks a checkpoint from
    before rlx recorded trails.
    """
    return state["snapshots"][0]["trail"] != b""


def _lost_attributes(pairs: list[tuple[EnvSnapshot, EnvSnapshot]], is_complete: bool) -> list[str]:
    """Return the attributes that differ between each saved snapshot and its replayed one."""
    lost = set()
    for saved, now in pairs:
        # A replay that stopped early differs in all that its missing steps would have changed.
        expected = saved.attributes if is_complete else saved.attributes_at_seed
        actual = now.attributes if is_complete else now.attributes_at_seed
        lost |= {key for key in saved.changed_attributes if actual.get(key) != expected.get(key)}
    return sorted(lost)
