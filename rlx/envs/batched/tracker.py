"""The episodes under way in a batched simulator, and their return at a resume.

A simulator takes one seed for all its copies, so no copy can be given a new one on the way. A
resume loads the simulator's `state_dict` if that holds everything. Otherwise it replays every
action since the first seed.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from typing import Any

from rlx.config.environments import EnvConfig
from rlx.config.schema import TrainConfig
from rlx.envs.journal import READ_ONLY_METHODS, EnvCall, Journal
from rlx.envs.quick_check import quick_check
from rlx.envs.tracker import EpisodeTracker
from rlx.envs.vector.base import EnvSnapshot, Observation
from rlx.envs.vector.pool import Backend
from rlx.errors import InputError

# Every checkpoint holds the actions, so they are kept only up to this size.
MAX_ACTION_BYTES = 256e6
SAVE_STATE = "give the simulator state_dict and load_state_dict, with all its arrays and generators"
_STEPS_BETWEEN_CHECKS = 10

log = logging.getLogger(__name__)


def make_tracker(config: TrainConfig, backend: Backend, **keys: Any) -> EpisodeTracker:
    """Build a run's training environments, under the kind of tracker that suits them."""
    arguments = config.env, config.n_envs, backend
    if not config.env.is_batched:
        return EpisodeTracker(*arguments, seed=config.seed, **keys)
    facts = quick_check(config.env, config.hardware).trial.batch
    assert facts
    return BatchedTracker(*arguments, seed=config.seed, state_is_whole=facts.state_is_whole, **keys)


class BatchedTracker(EpisodeTracker):
    """The tracker of a batched simulator. `state_is_whole` comes from `BatchFacts`."""

    def __init__(
        self, config: EnvConfig, count: int, backend: Backend, *, state_is_whole: bool, **keys: Any
    ) -> None:
        self._state_is_whole = state_is_whole
        super().__init__(config, count, backend, **keys)

    def call(
        self, indices: Sequence[int], call: EnvCall, *, may_only_read: bool = False
    ) -> list[Any]:
        """Make a call on the simulator, which is one object. The journal has it under copy 0."""
        if call.name in READ_ONLY_METHODS:
            return call.apply(self.envs, indices)
        if 0 not in indices:
            raise InputError(
                f"{call.name} is for the whole of a batched simulator, and cannot be applied to "
                "some of its copies. Leave out `indices`."
            )
        results = call.apply(self.envs, indices)
        self._calls.record(self._journal.steps, [0], call)
        return results

    def state_dict(self) -> dict[str, Any]:
        if self._state_at_close:
            return self._state_at_close[0]
        state = super().state_dict()
        if self._state_is_whole:
            lengths = self.steps - self._started_at
            episodes = self.observations, self._scores, lengths, self.awaiting_reset
            state["episodes"] = copy.deepcopy(episodes)
        return state

    def load_state_dict(
        self, state: dict[str, Any], on_first_reset: Callable[[], None] = lambda: None
    ) -> bool:
        if "episodes" not in state:
            return super().load_state_dict(state, on_first_reset)
        self._journal.load_state_dict(state["journal"])
        self.restore_changes(state, on_first_reset)
        self.observations, self._scores, lengths, self.awaiting_reset = state["episodes"]
        self._started_at = self.steps - lengths
        return True

    def inexact_reasons(self) -> list[str]:
        reasons = super().inexact_reasons()
        if not (self._state_is_whole or self._journal.can_replay()):
            reasons.append(f"the actions were too many to keep for a replay; {SAVE_STATE}")
        return reasons

    def _make_journal(self, count: int, seed: int, rank: int, ranks: int) -> Journal:
        max_bytes = 0 if self._state_is_whole or not self.config.replay else MAX_ACTION_BYTES
        return _BatchedJournal(count, max_bytes, seed, rank, ranks)

    def _take_snapshots(self) -> list[EnvSnapshot]:
        return self.envs.snapshot([0])

    def _load_calls_and_snapshots(self, state: dict[str, Any]) -> None:
        super()._load_calls_and_snapshots(state)
        self._snapshots = self._snapshots[:1]

    def _restore_replaced(self, indices: range) -> Observation:
        seeds = [*map(self._journal.fresh_seed, indices)]
        first = self.envs.reset(indices, seeds)
        before = self._calls.startup_calls(0) + self._calls.between(0, stop=self._calls_at_snapshot)
        since, state = self._calls.between(0, self._calls_at_snapshot), self._snapshots[0].state
        if not (before or state or since):
            return first
        self._repeat(0, before, state)
        self._repeat(0, since)
        return self.envs.reset(indices, seeds)


class _BatchedJournal(Journal):
    """A journal that offers no seeds, and keeps the actions while they fit in `max_bytes`."""

    def __init__(self, count: int, max_bytes: float, seed: int, rank: int, ranks: int) -> None:
        super().__init__(count, 0, seed, rank, ranks)
        self._max_bytes = max_bytes

    def _offer_seeds(self) -> None:
        kept = self.replay_length if self.can_replay() else 0
        if kept and kept * len(self._actions[-1]) > self._max_bytes:
            if self._max_bytes:
                log.warning(
                    "From here on, a resume starts fresh episodes, since the actions are too many "
                    "to keep for a replay. For an exact one, %s.",
                    SAVE_STATE,
                )
            kept = 0
        self._keep_last(kept)
        self._next_offer_at = kept + _STEPS_BETWEEN_CHECKS
