"""Environments spread over hosts, with failed hosts replaced."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlx.config.environments import EnvConfig
from rlx.envs.backend import Backend
from rlx.envs.batch import End, Observation, Step, concatenate, stack
from rlx.envs.hosts import Host, HostFailure, InlineHost, WorkerHost
from rlx.errors import RunError

# Failures further apart than this many steps are not "repeated": a week's run may see several.
_FAILURE_MEMORY_STEPS = 10_000

log = logging.getLogger(__name__)


@dataclass
class _Share:
    envs: range
    host: Host
    failed_at: list[int] = field(default_factory=list)

    def own(self, by_env: Mapping[int, int]) -> dict[int, int]:
        return {env - self.envs.start: value for env, value in by_env.items() if env in self.envs}


class EnvPool:
    """Steps like a Batch. `fresh_seed(env)` seeds an environment whose host was replaced."""

    def __init__(
        self,
        config: EnvConfig,
        count: int,
        backend: Backend,
        *,
        seed: int = 0,
        fresh_seed: Callable[[int], int] = lambda env: env,
        on_replacement: Callable[[str], None] = lambda message: None,
    ) -> None:
        self.count = count
        self._config, self._backend, self._seed = config, backend, seed
        self._fresh_seed, self._on_replacement = fresh_seed, on_replacement
        self._steps = 0
        self._shares: list[_Share] = []
        hosts = min(count, backend.workers) if backend.kind == "process" else 1
        try:
            for index in range(hosts):
                envs = range(count * index // hosts, count * (index + 1) // hosts)
                self._shares.append(_Share(envs, self._start_host(envs)))
            for share in self._shares:
                self.observation_space, self.action_space = self._insist(share)
        except BaseException:
            self.close()
            raise

    def reset(self, seeds: Mapping[int, int]) -> dict[int, Observation]:
        shares = [share for share in self._shares if share.own(seeds)]
        for share in shares:
            share.host.request("reset", share.own(seeds))
        observations: dict[int, Observation] = {}
        for share in shares:
            try:
                own = share.host.answer()
            except HostFailure as failure:
                own = self._replace(share, failure)
            observations |= {share.envs[index]: each for index, each in own.items()}
        return observations

    def step(self, actions: np.ndarray, reseeds: Mapping[int, int]) -> Step:
        self._steps += 1
        if len(self._shares) == 1:
            self._shares[0].host.request("step", actions, reseeds)
            return self._step_answer(self._shares[0])
        for share in self._shares:
            share.host.request(
                "step", actions[share.envs.start : share.envs.stop], share.own(reseeds)
            )
        steps = [self._step_answer(share) for share in self._shares]
        return Step(
            concatenate([step.observations for step in steps]),
            np.concatenate([step.rewards for step in steps]),
            np.concatenate([step.scores for step in steps]),
            [
                end._replace(env=share.envs[end.env])
                for share, step in zip(self._shares, steps, strict=True)
                for end in step.ends
            ],
        )

    def call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        self._shares[0].host.request("call", name, *arguments, **keywords)
        return self._insist(self._shares[0])

    def close(self) -> None:
        for share in self._shares:
            share.host.close(patience=2.0 / len(self._shares))
        self._shares = []

    def _start_host(self, envs: range) -> Host:
        # The first host is asked for its answer first, by when the workers are under way.
        if self._backend.kind == "process" and not (self._backend.trainer_helps and 0 in envs):
            seed = (self._seed + envs.start + self._steps) % 2**32
            return WorkerHost(self._config, len(envs), seed, self._backend.timeout)
        return InlineHost(self._config, len(envs), self._backend.workers)

    def _insist(self, share: _Share) -> Any:
        try:
            return share.host.answer()
        except HostFailure as failure:
            raise RunError(self._describe(share, failure)) from None

    def _step_answer(self, share: _Share) -> Step:
        try:
            return share.host.answer()
        except HostFailure as failure:
            fresh = self._replace(share, failure)
        nothing = np.zeros(len(fresh))
        ends = [End(index, None, truncated=True, broken=True) for index in fresh]
        return Step(stack(list(fresh.values()), self.observation_space), nothing, nothing, ends)

    def _replace(self, share: _Share, failure: HostFailure) -> dict[int, Observation]:
        while True:
            share.host.close(patience=0.0)
            share.failed_at = [
                step for step in share.failed_at if self._steps - step < _FAILURE_MEMORY_STEPS
            ] + [self._steps]
            message = self._describe(share, failure)
            if len(share.failed_at) > self._backend.max_restarts:
                if len(share.failed_at) > 1:
                    message += (
                        f"\nIt has failed {len(share.failed_at)} times (hardware.max_restarts)."
                    )
                raise RunError(message)
            log.warning("%s\nReplacing it; its unfinished episodes are not logged.", message)
            self._on_replacement(message)
            share.host = self._start_host(share.envs)
            try:
                share.host.answer()
                seeds = {env: self._fresh_seed(env) for env in share.envs}
                share.host.request("reset", share.own(seeds))
                return share.host.answer()
            except HostFailure as next_failure:
                failure = next_failure

    def _describe(self, share: _Share, failure: HostFailure) -> str:
        host = "worker" if isinstance(share.host, WorkerHost) else "inline host"
        first, last = share.envs[0], share.envs[-1]
        envs = f"environment {first}" if first == last else f"environments {first}-{last}"
        return f"The {host} of {envs} {failure}"
