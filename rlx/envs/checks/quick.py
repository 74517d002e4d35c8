"""The quick check before training: one spare copy of the environment, tried for a few steps."""

import contextlib
import dataclasses
import operator
from typing import Any, NamedTuple

from gymnasium import Space

from rlx.config.environments import SUCCESS_KEY, EnvConfig, family_of
from rlx.config.schema import HardwareConfig, TrainConfig
from rlx.envs.checks.trial import Trial
from rlx.envs.vector.backend import Backend
from rlx.envs.vector.base import Call
from rlx.envs.vector.pool import EnvPool
from rlx.errors import BrokenEnvironment, EnvironmentFault

_QUICK_STEPS, _QUICK_SECONDS = 15, 0.5


class Findings(NamedTuple):
    """An environment's spaces as the policy has them, and what its trial showed."""

    observation_space: Space[Any]
    action_space: Space[Any]
    trial: Trial


# A copy can take long to build, so a command asks about each environment only once.
_found: dict[str, Findings] = {}


def quick_check(env: EnvConfig, hardware: HardwareConfig) -> Findings:
    """Raise if an environment cannot train. Under `env.replay=false` it takes no step."""
    key = repr(vars(env) | {"info_keys": None})
    if key not in _found:
        try:
            _found[key] = examine(
                env, hardware, _QUICK_STEPS * env.replay, _QUICK_SECONDS, is_wary=True
            )
        except BrokenEnvironment:
            # An environment that is taken as it is, as in runs from before this check, may go on.
            if getattr(env, "adapt", True):
                raise
            _found[key] = examine(env, hardware, 0, 0.0)
    return _found[key]


def forget_findings() -> None:
    """Call when a command ends and its process goes on, since users' code may then change."""
    _found.clear()


def repeats_itself(env: EnvConfig, hardware: HardwareConfig) -> bool:
    """Whether a second spare copy returns what the first did, from the same seed and actions."""
    try:
        first = quick_check(env, hardware).trial
        second = examine(env, hardware, first.steps, _QUICK_SECONDS).trial
    except BrokenEnvironment:
        return False
    return all(map(operator.eq, first.checksums, second.checksums))


def first_state(env: EnvConfig, hardware: HardwareConfig) -> bytes | None:
    """The state of a spare copy and its wrappers after one reset."""
    with contextlib.closing(EnvPool(env, 1, trial_backend(env, hardware))) as pool:
        pool.reset({0: 0})
        return pool.call([0], Call("state"))[0]


def examine(
    env: EnvConfig, hardware: HardwareConfig, steps: int, seconds: float, *, is_wary: bool = False
) -> Findings:
    """Build one copy, play it at random, and close it. Raises BrokenEnvironment."""
    call = Call("try_out", "", (steps if family_of(env).is_gymnasium else 0, seconds, is_wary))
    try:
        with contextlib.closing(EnvPool(env, 1, trial_backend(env, hardware))) as pool:
            trial = pool.call([0], call)[0] or Trial()
            return Findings(pool.observation_space, pool.action_space, trial)
    except (BrokenEnvironment, EnvironmentFault) as error:
        raise BrokenEnvironment(f"{env.name or env.env_id} cannot train. {error}") from None


def trial_backend(env: EnvConfig, hardware: HardwareConfig) -> Backend:
    """Where to build environments that are only looked at: inline, unless they need a worker."""
    contained = hardware.vec == "process" or "inline" not in family_of(env).backends
    kind: Any = "process" if contained else "inline"
    return Backend(kind, 1, hardware.timeout, may_isolate=hardware.vec != "inline")


def with_success_column(config: TrainConfig) -> TrainConfig:
    """The configuration of a run that has not started, logging success if there is any to log."""
    env = config.env
    if SUCCESS_KEY in (*env.info_keys, *env.info_sums) or not family_of(env).is_gymnasium:
        return config
    if not quick_check(env, config.hardware).trial.reports_success:
        return config
    keys = [*env.info_keys, SUCCESS_KEY]
    return dataclasses.replace(config, env=dataclasses.replace(env, info_keys=keys))
