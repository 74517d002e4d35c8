"""Environments spread over workers, with failed workers replaced."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rlx.config.environments import EnvConfig
from rlx.envs.vector.backend import Backend
from rlx.envs.vector.base import Call, End, Observation, Step, concatenate, stack
from rlx.envs.vector.workers import InlineWorker, ProcessWorker, Worker, WorkerFailure
from rlx.errors import EnvironmentFault
from rlx.system.resources import require_memory

# Failures further apart than this many steps are not "repeated": a week's run may see several.
FAILURE_MEMORY_STEPS = 10_000
_WORKER_BYTES = 50e6

log = logging.getLogger(__name__)


@dataclass
class _Shard:
    envs: range
    worker: Worker
    failed_at: list[int] = field(default_factory=list)
    # Where the last worker raised, until the new one shows that it can finish an episode.
    raised_in: list[str] = field(default_factory=list)
    # The first observations of a worker that was replaced between two steps.
    restarted: dict[int, Observation] | None = None

    def own(self, by_env: Mapping[int, int]) -> dict[int, int]:
        return {env - self.envs.start: value for env, value in by_env.items() if env in self.envs}


class EnvPool:
    """Environments spread over workers, which step like one VectorEnv.

    `seed` fixes what their constructors draw. An environment whose worker was replaced is
    sent `earlier_calls(env)` again, and then seeded with `fresh_seed(env)`.
    """

    def __init__(
        self,
        config: EnvConfig,
        count: int,
        backend: Backend,
        *,
        seed: int = 0,
        fresh_seed: Callable[[int], int] = lambda env: env,
        earlier_calls: Callable[[int], list[Call]] = lambda env: [],
        on_replacement: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.count = count
        self.backend, self._config, self._seed = backend, config, seed
        self._fresh_seed, self._on_replacement = fresh_seed, on_replacement
        self._earlier_calls = earlier_calls
        self._steps = 0
        self._shards: list[_Shard] = []
        self._shown: list[list[str]] = []  # the places of the errors whose traceback was logged
        try:
            self._start()
        except BaseException:
            self.close()
            raise

    def reset(self, seeds: Mapping[int, int]) -> dict[int, Observation]:
        """Start a new episode in the environments that `seeds` names."""
        shards = [shard for shard in self._shards if shard.own(seeds)]
        for shard in shards:
            shard.worker.request("reset", shard.own(seeds))
        observations: dict[int, Observation] = {}
        for shard in shards:
            try:
                own = shard.worker.answer()
            except WorkerFailure as failure:
                own = self._replace(shard, failure)
            observations |= {shard.envs[index]: each for index, each in own.items()}
        return observations

    def step(
        self, actions: np.ndarray, reseeds: Mapping[int, int], with_infos: bool = False
    ) -> Step:
        """Step all environments. Those of a worker that fails end their episodes as broken."""
        self._steps += 1
        if len(self._shards) == 1 and not self._shards[0].restarted:
            self._shards[0].worker.request("step", actions, reseeds, with_infos)
            return self._step_answer(self._shards[0])
        for shard in self._shards:
            if not shard.restarted:
                own = actions[shard.envs.start : shard.envs.stop]
                shard.worker.request("step", own, shard.own(reseeds), with_infos)
        steps = [self._step_answer(shard) for shard in self._shards]
        return Step(
            concatenate([step.observations for step in steps]),
            np.concatenate([step.rewards for step in steps]),
            np.concatenate([step.scores for step in steps]),
            [
                end._replace(env=shard.envs[end.env])
                for shard, step in zip(self._shards, steps, strict=True)
                for end in step.ends
            ],
            [info for step in steps for info in step.infos or []] if with_infos else None,
        )

    def call(self, envs: Sequence[int], call: Call) -> list[Any]:
        """Do something to some of the environments. What it raises there is raised here."""
        answers: dict[int, Any] = {}
        for shard in self._shards:
            own = [env for env in dict.fromkeys(envs) if env in shard.envs]
            while own and own[0] not in answers:
                shard.worker.request("call", [env - shard.envs.start for env in own], call)
                try:
                    answers.update(zip(own, shard.worker.answer(), strict=True))
                except WorkerFailure as failure:
                    shard.restarted = self._replace(shard, failure)
        return [answers[env] for env in envs]

    def inline_envs(self) -> list[Any] | None:
        """The Gymnasium environments themselves, if all of them are in this process."""
        worker, *others = (shard.worker for shard in self._shards)
        is_inline = isinstance(worker, InlineWorker) and not others
        return getattr(worker.envs, "envs", None) if is_inline else None  # type: ignore[attr-defined]

    def close(self) -> None:
        """End the workers, within about two seconds."""
        for shard in self._shards:
            shard.worker.close(patience=2.0 / len(self._shards))
        self._shards = []

    def _start(self) -> None:
        if not (failures := self._start_workers()):
            return
        shard, failure = failures[0]
        message, backend = self._describe(shard, failure), self.backend
        if backend.may_isolate and not self._is_isolated() and "silent" not in failure.text:
            # Many simulators can be loaded only once in a process.
            self.close()
            require_memory(
                self.count * _WORKER_BYTES, f"{message}\nA process for each copy", "Lower n_envs."
            )
            self.backend = replace(backend, kind="process", workers=self.count, trainer_helps=False)
            if not (failures := self._start_workers()):
                return
        if len(failures) < len(self._shards):
            message = self._describe(*failures[0]) + (
                f"\nOnly {len(self._shards) - len(failures)} of {self.count} copies could be "
                "built. If this machine can run only one at a time, use n_envs=1."
                * self._is_isolated()
            )
        if self.count > 1 and not self._is_isolated():
            message += (
                "\nIf it can be built only once in a process, leave hardware.vec and "
                "hardware.workers at auto."
            )
        raise EnvironmentFault(message)

    def _start_workers(self) -> list[tuple[_Shard, WorkerFailure]]:
        """Returns those that could not build their environments."""
        count, failures = self.count, []
        workers = min(count, self.backend.workers) if self.backend.kind == "process" else 1
        for index in range(workers):
            envs = range(count * index // workers, count * (index + 1) // workers)
            self._shards.append(_Shard(envs, self._start_worker(envs)))
        for shard in self._shards:
            try:
                self.observation_space, self.action_space = shard.worker.answer()
            except WorkerFailure as failure:
                failures.append((shard, failure))
        return failures

    def _is_isolated(self) -> bool:
        workers = [shard.worker for shard in self._shards]
        return sum(isinstance(each, ProcessWorker) for each in workers) == self.count

    def _start_worker(self, envs: range) -> Worker:
        seed = self._seed + envs.start
        # The first worker is asked for its answer first, by when the workers are under way.
        if self.backend.kind == "process" and not (self.backend.trainer_helps and 0 in envs):
            return ProcessWorker(self._config, len(envs), seed, self.backend.timeout)
        return InlineWorker(self._config, len(envs), self.backend.workers, seed)

    def _step_answer(self, shard: _Shard) -> Step:
        fresh = shard.restarted
        if fresh is None:
            try:
                step = shard.worker.answer()
            except WorkerFailure as failure:
                fresh = self._replace(shard, failure)
            else:
                if step.ends:
                    shard.raised_in = []
                return step
        shard.restarted = None
        observations = stack(list(fresh.values()), self.observation_space)
        nothing = np.zeros(len(fresh))
        ends = [End(index, None, truncated=True, broken=True) for index in fresh]
        return Step(observations, nothing, nothing, ends, [{} for _ in fresh])

    def _replace(self, shard: _Shard, failure: WorkerFailure) -> dict[int, Observation]:
        while True:
            shard.worker.close(patience=0.0)
            shard.failed_at = [
                step for step in shard.failed_at if self._steps - step < FAILURE_MEMORY_STEPS
            ] + [self._steps]
            message = self._describe(shard, failure)
            shown = self._describe(shard, failure, once=True)
            if failure.place and failure.place == shard.raised_in:
                raise EnvironmentFault(
                    f"{shown}\nA new worker met the same error before any episode ended, so it is "
                    f"no passing fault. {EnvironmentFault.REMEDY}."
                )
            if (count := len(shard.failed_at)) > self.backend.max_restarts:
                again = f"\nIt has failed {count} times (hardware.max_restarts)." * (count > 1)
                raise EnvironmentFault(shown + again)
            shard.raised_in = failure.place
            log.warning("%s\nReplacing it; its unfinished episodes are not logged.", shown)
            self._on_replacement(message)
            shard.worker = self._start_worker(shard.envs)
            try:
                shard.worker.answer()
                self._repeat_calls(shard)
                seeds = {env: self._fresh_seed(env) for env in shard.envs}
                shard.worker.request("reset", shard.own(seeds))
                return shard.worker.answer()
            except WorkerFailure as next_failure:
                failure = next_failure

    def _repeat_calls(self, shard: _Shard) -> None:
        """Without this, a new worker would lose its place in a curriculum."""
        for index, env in enumerate(shard.envs):
            if calls := self._earlier_calls(env):
                shard.worker.request("reset", {index: self._seed})
                shard.worker.answer()
            for call in calls:
                shard.worker.request("call", [index], call)
                shard.worker.answer()

    def _describe(self, shard: _Shard, failure: WorkerFailure, *, once: bool = False) -> str:
        """With `once`, a traceback that was given before is cut to its last line."""
        worker = "worker" if isinstance(shard.worker, ProcessWorker) else "inline worker"
        first, last = shard.envs[0], shard.envs[-1]
        envs = f"environment {first}" if first == last else f"environments {first}-{last}"
        if once and failure.place:
            if failure.place in self._shown:
                error = failure.trace.splitlines()[-1]
                return f"The {worker} of {envs} {failure.text}, as above: {error}"
            self._shown.append(failure.place)
        return f"The {worker} of {envs} {failure}"
