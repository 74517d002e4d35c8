"""`EnvPool`, a `VectorEnv` that spreads its copies over workers, and replaces those that fail."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar, cast

import numpy as np
from gymnasium import Env

from rlx.config.environments import EnvConfig
from rlx.envs.vector.base import (
    EndedEpisodes,
    Observation,
    Step,
    VectorEnv,
    concatenate,
    take_rows,
)
from rlx.envs.vector.workers import InlineWorker, ProcessWorker, WorkerFailure
from rlx.errors import EnvironmentFault, InputError, PermanentEnvironmentFault
from rlx.system.resources import require_memory

# Failures further apart than this do not add up, since a week's run may see several.
FAILURE_MEMORY_STEPS = 10_000
_WORKER_BYTES = 50e6
_CLOSE_SECONDS = 2.0

Method = TypeVar("Method", bound=Callable[..., object])

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    """Where a pool's environments run, and how many failures it accepts."""

    kind: Literal["inline", "process", "native"] = "inline"  # as in hardware.vec
    workers: int = 1  # processes, or the threads of a native simulator
    timeout: float = 120.0
    max_restarts: int = 0
    trainer_helps: bool = False  # the trainer takes one worker's place, instead of waiting
    may_isolate: bool = False  # if the copies cannot be built so, each may get its own process

    def __str__(self) -> str:
        if self.trainer_helps:
            others = "1 worker" if self.workers == 2 else f"{self.workers - 1} workers"
            return f"shared by the trainer and {others}"
        if self.kind == "process":
            return f"in {self.workers} worker {'process' if self.workers == 1 else 'processes'}"
        if self.kind == "native":
            return f"native on {self.workers} {'thread' if self.workers == 1 else 'threads'}"
        return "inline"


@dataclass
class _Shard:
    """One worker, and the range of the pool's copies that it holds."""

    indices: range
    worker: InlineWorker | ProcessWorker
    failed_at: list[int] = field(default_factory=list)  # the steps of its recent failures
    # Where the previous worker raised. It is cleared once the new one finishes an episode.
    raised_at: str | None = None
    # The first observations of a worker that was replaced between two steps. The next step returns
    # them, as the result of a failed step.
    restarted: Observation = None

    def to_local(self, indices: Sequence[int]) -> list[int]:
        """Return those of the pool's indices that are in this shard, as its worker counts them."""
        return [index - self.indices.start for index in indices if index in self.indices]


def _forwarded(method: Method) -> Method:
    """Return EnvPool's version of a method of VectorEnv, which the workers carry out."""
    name = method.__name__
    return cast(Method, lambda pool, /, *args, **kwargs: pool._forward(name, *args, **kwargs))


class EnvPool(VectorEnv):
    """Builds `count` environments in this process or in workers, and steps them as one.

    `seed` fixes what their constructors draw at random. A worker that dies, hangs or raises is
    replaced up to `backend.max_restarts` times. `restore` then gets the indices of its copies, and
    must reset them and return their first observations. `on_replacement` gets a description.
    """

    def __init__(
        self,
        config: EnvConfig,
        count: int,
        backend: Backend,
        *,
        seed: int = 0,
        restore: Callable[[range], Observation] | None = None,
        on_replacement: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.num_envs, self.backend = count, backend
        self._config, self._seed = config, seed
        self._restore = restore or (lambda indices: self.reset(indices, indices))
        self._on_replacement = on_replacement
        self._steps = 0
        self._shards: list[_Shard] = []
        self._is_restoring = False
        self._logged_places: set[str] = set()  # of the errors whose traceback was shown
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> Observation:
        seed_of = dict(zip(indices, seeds, strict=True))
        shards = [(shard, local) for shard in self._shards if (local := shard.to_local(indices))]
        for shard, local in shards:
            shard.worker.request("reset", local, [seed_of[shard.indices[at]] for at in local])
        batches = []
        for shard, local in shards:
            try:
                batches.append(shard.worker.result())
            except WorkerFailure as failure:
                batches.append(take_rows(self._replace(shard, failure), local))
        return concatenate(batches)

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int] = {}, with_infos: bool = False
    ) -> Step:
        """Step every copy. Those of a worker that fails are truncated, and listed in `failed`."""
        self._steps += 1
        shard = self._shards[0]
        if len(self._shards) == 1 and shard.worker.envs and shard.restarted is None:
            # A shortcut for the usual case, in which all copies are in this process.
            try:
                step = shard.worker.envs.step(actions, reseeds, with_infos)
            except InputError:
                raise
            except (Exception, SystemExit) as error:
                return _failed_step(shard, self._replace(shard, WorkerFailure.raised(error)))
            if step.ended:
                shard.raised_at = None
            return step

        for shard in self._shards:
            if shard.restarted is None:
                start, stop = shard.indices.start, shard.indices.stop
                seeds = {at - start: seed for at, seed in reseeds.items() if start <= at < stop}
                shard.worker.request("step", actions[start:stop], seeds, with_infos)
        steps = [self._step_result(shard) for shard in self._shards]
        return steps[0] if len(steps) == 1 else _joined(self._shards, steps, with_infos)

    def close(self) -> None:
        """End the workers, within about two seconds."""
        for shard in self._shards:
            shard.worker.close(patience=_CLOSE_SECONDS / len(self._shards))
        self._shards = []

    pause = _forwarded(VectorEnv.pause)
    get_attr = _forwarded(VectorEnv.get_attr)
    set_attr = _forwarded(VectorEnv.set_attr)
    has_attr = _forwarded(VectorEnv.has_attr)
    env_method = _forwarded(VectorEnv.env_method)
    is_wrapped = _forwarded(VectorEnv.is_wrapped)
    render = _forwarded(VectorEnv.render)
    reset_infos = _forwarded(VectorEnv.reset_infos)
    save_state = _forwarded(VectorEnv.save_state)
    load_state = _forwarded(VectorEnv.load_state)
    snapshot = _forwarded(VectorEnv.snapshot)
    trail_end = _forwarded(VectorEnv.trail_end)
    try_out = _forwarded(VectorEnv.try_out)

    def gym_envs(self) -> list[Env[Any, Any]] | None:
        envs = self._shards[0].worker.envs
        return envs.gym_envs() if envs and len(self._shards) == 1 else None

    def use_fast_rng_swap(self) -> None:
        # Worker processes have no agent in them, and use it from the start.
        if envs := self._shards[0].worker.envs:
            envs.use_fast_rng_swap()

    def _forward(
        self, method: str, indices: Sequence[int], /, *args: Any, **kwargs: Any
    ) -> list[Any]:
        """Call a method in the workers that hold these copies. What it raises is raised here."""
        results = dict.fromkeys(indices)
        for shard in self._shards:
            local = shard.to_local(list(results))
            while local:
                shard.worker.request(method, local, *args, **kwargs)
                try:
                    values = shard.worker.result() or []
                except WorkerFailure as failure:
                    shard.restarted = self._replace(shard, failure)
                else:
                    results.update(zip((shard.indices[at] for at in local), values, strict=False))
                    break
        return [results[index] for index in indices]

    def _step_result(self, shard: _Shard) -> Step:
        if shard.restarted is not None:
            observations, shard.restarted = shard.restarted, None
            return _failed_step(shard, observations)
        try:
            step: Step = shard.worker.result()
        except WorkerFailure as failure:
            return _failed_step(shard, self._replace(shard, failure))
        if step.ended:
            shard.raised_at = None
        return step

    # Starting workers.

    def _start(self) -> None:
        failures = self._start_workers()
        if not failures:
            return
        message, is_hang = self._describe(*failures[0]), failures[0][1].is_hang
        may_isolate = self.backend.may_isolate and not (
            self._config.is_batched and self.num_envs > 1
        )
        if may_isolate and not self._is_isolated() and not is_hang:
            # Many simulators can be loaded only once in a process.
            self.close()
            needed = self.num_envs * _WORKER_BYTES
            require_memory(needed, f"{message}\nA process for each copy", "Lower n_envs.")
            self.backend = replace(
                self.backend, kind="process", workers=self.num_envs, trainer_helps=False
            )
            failures = self._start_workers()
            if not failures:
                return
        if built := len(self._shards) - len(failures):
            message = self._describe(*failures[0])
            if self._is_isolated():
                message += (
                    f"\nOnly {built} of {self.num_envs} copies could be built. If this machine "
                    "can run only one at a time, use n_envs=1."
                )
        if self.num_envs > 1 and not (self._is_isolated() or self._config.is_batched):
            message += (
                "\nIf it can be built only once in a process, leave hardware.vec and "
                "hardware.workers at auto."
            )
        raise EnvironmentFault(message)

    def _start_workers(self) -> list[tuple[_Shard, WorkerFailure]]:
        """Start all workers, and return those that could not build their environments."""
        count, failures = self.num_envs, []
        workers = min(count, self.backend.workers) if self.backend.kind == "process" else 1
        for number in range(workers):
            indices = range(count * number // workers, count * (number + 1) // workers)
            self._shards.append(_Shard(indices, self._new_worker(indices)))
        for shard in self._shards:
            try:
                built = shard.worker.wait_until_built()
            except WorkerFailure as failure:
                failures.append((shard, failure))
                continue
            self.observation_space, self.action_space = built.observation_space, built.action_space
            self.adaptation_recipe = built.adaptation_recipe
            if built.num_envs < len(shard.indices):  # a batched simulator of a fixed size
                self.num_envs, shard.indices = built.num_envs, range(built.num_envs)
        return failures

    def _new_worker(self, indices: range) -> InlineWorker | ProcessWorker:
        seed = self._seed + indices.start
        # The trainer takes the first shard. Its result is collected first, while the others work.
        if self.backend.kind == "process" and not (self.backend.trainer_helps and 0 in indices):
            return ProcessWorker(self._config, len(indices), seed, self.backend.timeout)
        is_native = self.backend.kind == "native"
        return InlineWorker(self._config, len(indices), self.backend.workers, seed, is_native)

    def _is_isolated(self) -> bool:
        """Return whether every copy has a process of its own."""
        processes = sum(isinstance(shard.worker, ProcessWorker) for shard in self._shards)
        return processes == self.num_envs

    # Replacing workers.

    def _replace(self, shard: _Shard, failure: WorkerFailure) -> Observation:
        """Replace a failed worker, and return the first observations of its new copies."""
        if self._is_restoring:
            raise failure  # the new worker failed too, which the loop below handles
        while True:
            shard.worker.close(patience=0.0)
            self._record_failure(shard, failure)
            shard.worker, self._is_restoring = self._new_worker(shard.indices), True
            try:
                shard.worker.wait_until_built()
                return self._restore(shard.indices)
            except WorkerFailure as next_failure:
                failure = next_failure
            finally:
                self._is_restoring = False

    def _record_failure(self, shard: _Shard, failure: WorkerFailure) -> None:
        """Report a failure, or raise EnvironmentFault if a new worker would not help."""
        recent = [step for step in shard.failed_at if self._steps - step < FAILURE_MEMORY_STEPS]
        shard.failed_at = [*recent, self._steps]
        shown = self._describe(shard, failure, brief=failure.place in self._logged_places)
        if failure.place:
            self._logged_places.add(failure.place)
        if failure.place and failure.place == shard.raised_at:
            raise PermanentEnvironmentFault(
                f"{shown}\nA new worker met the same error before any episode ended, so it is "
                "no passing fault. Mend the environment."
            )
        if len(shard.failed_at) > self.backend.max_restarts:
            if recent:
                shown += f"\nIt has failed {len(shard.failed_at)} times (hardware.max_restarts)."
            raise EnvironmentFault(shown)
        shard.raised_at = failure.place
        log.warning("%s\nReplacing it; its unfinished episodes are not logged.", shown)
        self._on_replacement(self._describe(shard, failure))

    def _describe(self, shard: _Shard, failure: WorkerFailure, *, brief: bool = False) -> str:
        """Return a message about a failure. If `brief`, only the traceback's last line is in it."""
        worker = "worker" if isinstance(shard.worker, ProcessWorker) else "inline worker"
        first, last = shard.indices[0], shard.indices[-1]
        envs = f"environment {first}" if first == last else f"environments {first}-{last}"
        if brief:
            error = failure.traceback.splitlines()[-1]
            return f"The {worker} of {envs} {failure.summary}, as above: {error}"
        return f"The {worker} of {envs} {failure}"


def _failed_step(shard: _Shard, observations: Observation) -> Step:
    """Return a step in which all of a shard's copies are truncated, with no reward.

    The last observations died with the worker, so the new first ones stand in for them.
    """
    count = len(shard.indices)
    rows, rewards, everywhere = np.arange(count), np.zeros(count), np.ones(count, dtype=bool)
    ended = EndedEpisodes(rows, take_rows(observations, rows), everywhere, everywhere, [()] * count)
    infos: list[dict[str, Any]] = [{} for _ in range(count)]
    return Step(observations, rewards, rewards, ended, infos, failed=tuple(range(count)))


def _joined(shards: list[_Shard], steps: list[Step], with_infos: bool) -> Step:
    """Join the steps of all shards into one, under the pool's indices."""
    parts = [(shard.indices.start, step) for shard, step in zip(shards, steps, strict=True)]
    ends = [(start, step.ended) for start, step in parts if step.ended]
    ended = None
    if ends:
        ended = EndedEpisodes(
            concatenate([end.indices + start for start, end in ends]),
            concatenate([end.final_observations for _, end in ends]),
            concatenate([end.truncated for _, end in ends]),
            concatenate([end.game_over for _, end in ends]),
            [extras for _, end in ends for extras in end.extras],
        )
    return Step(
        concatenate([step.observations for step in steps]),
        concatenate([step.rewards for step in steps]),
        concatenate([step.scores for step in steps]),
        ended,
        [info for step in steps for info in step.infos or []] if with_infos else None,
        tuple(start + index for start, step in parts for index in step.failed),
    )
