"""The calls through which users' code has changed the environments, kept to be made again."""

import pickle
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rlx.envs.vector.base import Call

MOST_CALLS = 20_000
# The mark of a seed that came before even the calls with which training starts.
_BEFORE_OPENING = -1
# These change nothing, and SB3 itself calls some of them all the time.
QUERIES = ("action_masks", "compute_reward", "render", "get_action_meanings")


class _Entry(NamedTuple):
    number: int
    step: int
    envs: tuple[int, ...] | None  # None is all of them
    call: bytes  # pickled, since the caller may go on to change its arguments


class CallLog:
    """Every `set_attr` and `env_method` of a run, with the step at which it came."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._entries: deque[_Entry] = deque()
        self._next_number = 0
        self._number_at_seed = [0] * count
        # Those made while training starts, which every resume makes again by itself.
        self.opening: list[tuple[Sequence[int], Call]] = []
        self.is_opening = True
        self.gap: str | None = None  # why the log is not complete

    def __bool__(self) -> bool:
        return bool(self._entries or self.opening)

    def add(self, step: int, envs: Sequence[int], call: Call) -> None:
        """Note a call that has been made, unless it can have changed nothing."""
        if call.kind not in ("set", "method") or call.name in QUERIES:
            return
        if self.is_opening:
            self.opening.append((envs, call))
            return
        try:
            pickled = pickle.dumps(tuple(call))
        except Exception:
            self.gap = f"the arguments of {call.name} on the environments cannot be pickled"
            return
        chosen = None if len(set(envs)) == self._count else tuple(envs)
        self._entries.append(_Entry(self._next_number, step, chosen, pickled))
        self._next_number += 1
        if len(self._entries) > MOST_CALLS:
            self._entries.popleft()

    @property
    def is_crowded(self) -> bool:
        """Whether calls are so many that it is worth finding out which ones only read."""
        return len(self._entries) >= MOST_CALLS // 20

    def note_gap(self, reason: str) -> None:
        """Note a change that is not in the log. A resume makes those of the start again itself."""
        if not self.is_opening:
            self.gap = reason

    def note_seed(self, env: int) -> None:
        """Mark the place among the calls at which an environment was seeded."""
        self._number_at_seed[env] = _BEFORE_OPENING if self.is_opening else self._next_number

    def has_forgotten(self, *, only_since_seeds: bool) -> bool:
        """Whether calls were dropped to keep the log short."""
        first_needed = max(min(self._number_at_seed), 0) if only_since_seeds else 0
        return bool(self._entries) and self._entries[0].number > first_needed

    @property
    def mark(self) -> int:
        """How many calls have been made, not counting the opening ones."""
        return self._next_number

    def is_first_seed(self, env: int) -> bool:
        """Whether an environment's last seed came before even the opening calls."""
        return self._number_at_seed[env] == _BEFORE_OPENING

    def all_for(self, env: int, mark: int) -> tuple[list[Call], list[Call]]:
        """Every call that an environment has had: those before a mark, and those since."""
        before, since = [call for envs, call in self.opening if env in envs], list[Call]()
        for number, _, call in self._for(env):
            (before if number < mark else since).append(call)
        return before, since

    def later_calls(self, env: int) -> list[Call]:
        """All but the opening calls."""
        return [call for _, _, call in self._for(env)]

    def before_seed(self, env: int) -> list[Call]:
        """The calls that came before an environment's last seed."""
        return [call for number, _, call in self._for(env) if number < self._number_at_seed[env]]

    def since_seeds(self) -> dict[int, list[tuple[int, Call]]]:
        """For each step, the environments and calls that came after their last seeds."""
        by_step: dict[int, list[tuple[int, Call]]] = {}
        for env, first in enumerate(self._number_at_seed):
            for number, step, call in self._for(env):
                if number >= first:
                    by_step.setdefault(step, []).append((env, call))
        return by_step

    def state_dict(self) -> dict[str, Any]:
        """A copy in plain values."""
        return {
            "entries": list(map(tuple, self._entries)),
            "next_number": self._next_number,
            "number_at_seed": list(self._number_at_seed),
            "gap": self.gap,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Put back a copy, even one from another number of environments."""
        self._entries = deque(_Entry(*entry) for entry in state["entries"])
        self._next_number, self.gap = state["next_number"], state["gap"]
        at_seed = state["number_at_seed"]
        self._number_at_seed = [at_seed[env % len(at_seed)] for env in range(self._count)]

    def _for(self, env: int) -> Iterator[tuple[int, int, Call]]:
        for number, step, envs, pickled in self._entries:
            if envs is None or env in envs:
                yield number, step, Call(*pickle.loads(pickled))
