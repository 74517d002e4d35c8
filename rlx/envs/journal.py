"""The journal: what was done to each environment since its last seeded reset.

Simulators often cannot be pickled. So a checkpoint keeps the seeds, the actions and the calls of
callbacks, and a resume repeats them on new environments.
"""

import enum
import pickle
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx.envs.seeding import training_seed
from rlx.envs.vector.base import VectorEnv

# These two bound the journal's memory. A longer episode is not replayed.
MAX_REPLAY_STEPS = 200_000
MAX_CALLS = 20_000
# Methods that change nothing, and are not recorded. SB3 itself calls some of them at every step.
READ_ONLY_METHODS = ("action_masks", "compute_reward", "render", "get_action_meanings")
# Stands for the call number of a seed that came before even the start-up calls.
_BEFORE_STARTUP = -1


class Journal:
    """Records seeds, actions and calls, and hands out the seeds.

    A copy is offered a new seed `reseed_after` steps after its last one, and takes it when its game
    ends. The actions before the oldest seed are dropped, which keeps a replay short.
    """

    def __init__(self, count: int, reseed_after: int, seed: int, rank: int, ranks: int) -> None:
        self.seeds = [0] * count  # each copy's last seed
        self.reseeds: dict[int, int] = {}  # the seeds on offer, by copy
        self.calls = CallLog(count)
        self._reseed_after = reseed_after
        self._run_seed, self._ranks = seed, ranks
        self._next_seed_number = rank
        self._seeded_at = np.zeros(count, dtype=np.int64)  # the step of each copy's last seed
        # The actions of each step from `_first_step` on. Bytes are cheap to append and to copy.
        self._actions: list[bytes] = []
        self._first_step = 0
        self._dtype: np.dtype[Any] | None = None
        self._shape: tuple[int, ...] = ()
        self._next_offer_at = 0  # seeds are offered when `_actions` reaches this length

    @property
    def steps(self) -> int:
        """The number of steps recorded so far, including those that were dropped."""
        return self._first_step + len(self._actions)

    @property
    def replay_length(self) -> int:
        """The number of steps since the oldest seed."""
        return self.steps - int(self._seeded_at.min())

    @property
    def has_reseeded(self) -> bool:
        """Whether a replay leaves out the first steps of some copy."""
        return bool(self._seeded_at.any())

    def can_replay(self) -> bool:
        """Return whether every action since the oldest seed is still kept."""
        return self.replay_length <= len(self._actions)

    def skip_seeds(self, count: int) -> None:
        """Skip `count` seeds, to get past those that an earlier start has used."""
        self._next_seed_number += count

    def fresh_seed(self, index: int) -> int:
        """Record and return a new seed, with which a copy is about to be reset."""
        self.reseeds.pop(index, None)
        self._record_seed(index, self._next_seed())
        return self.seeds[index]

    def record_actions(self, actions: np.ndarray) -> np.ndarray:
        """Record one step's actions, and return them in the dtype that a replay will use."""
        if actions.dtype is not self._dtype:
            # An equal dtype, such as an unpickled one, need not be the same object.
            if self._dtype is None or self._dtype == actions.dtype:
                self._dtype, self._shape = actions.dtype, actions.shape
            # SB3's random actions and its learnt ones can differ in dtype.
            actions = actions.astype(self._dtype, copy=False)
        if len(self._actions) >= self._next_offer_at:
            self._offer_seeds()
        self._actions.append(actions.tobytes())
        return actions

    def record_new_games(self, indices: Iterable[int]) -> None:
        """Record that these copies were reset, each with the seed on offer if it had one."""
        for index in indices if self.reseeds else ():
            if index in self.reseeds:
                self._record_seed(index, self.reseeds.pop(index))

    def replay(self) -> Iterator[tuple[int, dict[int, int], np.ndarray | None]]:
        """Yield each step since the oldest seed: its number, the seeds just before it, its actions.

        The last item is the step that is yet to be taken, which has no actions.
        """
        seeds_at: dict[int, dict[int, int]] = defaultdict(dict)
        for index, step in enumerate(self._seeded_at.tolist()):
            seeds_at[step][index] = self.seeds[index]
        for step in range(min(seeds_at), self.steps):
            actions = np.frombuffer(self._actions[step - self._first_step], self._dtype)
            yield step, seeds_at.get(step, {}), actions.reshape(self._shape).copy()
        yield self.steps, seeds_at.get(self.steps, {}), None

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the seeds and actions. The calls have a `state_dict` of their own."""
        return {
            "next_number": self._next_seed_number,
            "steps": self.steps,
            "seeds": list(self.seeds),
            "seeded_at": self._seeded_at.tolist(),
            "next_check": self._first_step + self._next_offer_at,
            "reseeds": dict(self.reseeds),
            "first_step": self._first_step,
            "actions": b"".join(self._actions),
            "layout": None if self._dtype is None else (self._dtype, self._shape),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._next_seed_number, self.reseeds = state["next_number"], dict(state["reseeds"])
        self.seeds, self._seeded_at = list(state["seeds"]), np.array(state["seeded_at"])
        self._first_step = state["first_step"]
        self._next_offer_at = state["next_check"] - self._first_step
        self._dtype, self._shape = state["layout"] or (None, ())
        actions, steps = state["actions"], state["steps"] - self._first_step
        size = len(actions) // max(steps, 1)
        self._actions = [actions[step * size : (step + 1) * size] for step in range(steps)]

    def _next_seed(self) -> int:
        # The ranks take turns, so no two of them get the same seed.
        number = self._next_seed_number
        self._next_seed_number += self._ranks
        return training_seed(self._run_seed, number)

    def _record_seed(self, index: int, seed: int) -> None:
        self.seeds[index], self._seeded_at[index] = seed, self.steps
        self.calls.record_seed(index)

    def _offer_seeds(self) -> None:
        """Offer a seed to each copy that is due for one, and drop the actions no replay needs."""
        for index in np.flatnonzero(self.steps - self._seeded_at >= self._reseed_after).tolist():
            if index not in self.reseeds:
                self.reseeds[index] = self._next_seed()
        self._keep_last(min(self.replay_length, MAX_REPLAY_STEPS))
        self._next_offer_at = len(self._actions) + self._reseed_after // 10

    def _keep_last(self, steps: int) -> None:
        """Drop the actions of all earlier steps."""
        unneeded = max(len(self._actions) - steps, 0)
        del self._actions[:unneeded]
        self._first_step += unneeded


class CallKind(enum.Enum):
    """The two ways in which SB3 lets user code change an environment."""

    SET_ATTR = "set"
    ENV_METHOD = "method"


class EnvCall(NamedTuple):
    """One `set_attr` or `env_method`, kept so that it can be repeated."""

    kind: CallKind
    name: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] | None = None

    def apply(self, envs: VectorEnv, indices: Sequence[int]) -> list[Any]:
        """Make the call on some copies, and return the result of each."""
        if self.kind is CallKind.ENV_METHOD:
            return envs.env_method(indices, self.name, *self.args, **self.kwargs or {})
        envs.set_attr(indices, self.name, *self.args)
        return [None for _ in indices]


class _Entry(NamedTuple):
    number: int
    step: int
    indices: tuple[int, ...] | None  # None stands for all copies
    call: bytes  # pickled, because the caller may change the arguments later


class CallLog:
    """Every `set_attr` and `env_method` of a run, numbered, with the step at which it came.

    Calls during start-up, such as those of `on_training_start`, are not saved in a checkpoint: the
    user's code makes them again at every resume.
    """

    def __init__(self, count: int) -> None:
        self.in_startup = True
        self.next_number = 0
        self.gap: str | None = None  # why the log is incomplete, if it is
        self._count = count
        self._startup_calls: list[tuple[Sequence[int], EnvCall]] = []
        self._entries: deque[_Entry] = deque()
        self._number_at_seed = [0] * count  # `next_number` at each copy's last seed

    def __bool__(self) -> bool:
        return bool(self._entries or self._startup_calls)

    @property
    def is_crowded(self) -> bool:
        """Whether the log is so full that calls which only read should be kept out of it."""
        return len(self._entries) >= MAX_CALLS // 20

    def record(self, step: int, indices: Sequence[int], call: EnvCall) -> None:
        """Record a call that has been made."""
        if self.in_startup:
            self._startup_calls.append((indices, call))
            return
        try:
            pickled = pickle.dumps((call.kind.value, *call[1:]))
        except Exception:
            self.gap = f"the arguments of {call.name} on the environments cannot be pickled"
            return
        chosen = None if len(set(indices)) == self._count else tuple(indices)
        self._entries.append(_Entry(self.next_number, step, chosen, pickled))
        self.next_number += 1
        if len(self._entries) > MAX_CALLS:
            self._entries.popleft()

    def record_gap(self, reason: str) -> None:
        """Record that an environment was changed in a way that the log cannot hold."""
        if not self.in_startup:
            self.gap = reason

    def record_seed(self, index: int) -> None:
        """Record where among the calls a copy was seeded."""
        self._number_at_seed[index] = _BEFORE_STARTUP if self.in_startup else self.next_number

    def was_seeded_before_startup(self, index: int) -> bool:
        """Return whether a copy still has its first seed, which came before all calls."""
        return self._number_at_seed[index] == _BEFORE_STARTUP

    def has_dropped_calls(self, *, only_since_seeds: bool) -> bool:
        """Return whether calls were dropped to keep the log short."""
        first_needed = max(min(self._number_at_seed), 0) if only_since_seeds else 0
        return bool(self._entries) and self._entries[0].number > first_needed

    def startup_calls(self, index: int) -> list[EnvCall]:
        """Return the calls on a copy during start-up."""
        return [call for indices, call in self._startup_calls if index in indices]

    def between(self, index: int, start: int = 0, stop: int | None = None) -> list[EnvCall]:
        """Return the calls on a copy after start-up, from number `start` up to `stop`."""
        return [call for _, call in self._calls_on(index, start, stop)]

    def before_seed(self, index: int) -> list[EnvCall]:
        """Return the calls on a copy after start-up and before its last seed."""
        return self.between(index, stop=self._number_at_seed[index])

    def since_seeds(self) -> dict[int, list[tuple[int, EnvCall]]]:
        """Return the calls since each copy's last seed, as {step: [(copy's index, call)]}."""
        by_step: dict[int, list[tuple[int, EnvCall]]] = {}
        for index, start in enumerate(self._number_at_seed):
            for step, call in self._calls_on(index, start, None):
                by_step.setdefault(step, []).append((index, call))
        return by_step

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the log, in plain values."""
        return {
            "entries": list(map(tuple, self._entries)),
            "next_number": self.next_number,
            "number_at_seed": list(self._number_at_seed),
            "gap": self.gap,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned, even for another number of copies."""
        self._entries = deque(_Entry(*entry) for entry in state["entries"])
        self.next_number, self.gap = state["next_number"], state["gap"]
        at_seed = state["number_at_seed"]
        self._number_at_seed = [at_seed[index % len(at_seed)] for index in range(self._count)]

    def _calls_on(self, index: int, start: int, stop: int | None) -> Iterator[tuple[int, EnvCall]]:
        numbers = range(start, self.next_number if stop is None else stop)
        for number, step, indices, pickled in self._entries:
            if number in numbers and (indices is None or index in indices):
                kind, *rest = pickle.loads(pickled)
                yield step, EnvCall(CallKind(kind), *rest)
