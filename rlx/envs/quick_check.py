"""What rlx learns from a spare copy before training: whether it works, and where to run it."""

import operator
from dataclasses import replace
from typing import Any, NamedTuple

from gymnasium import Space

from rlx.config.environments import SUCCESS_KEY, EnvConfig, GymConfig, family_of
from rlx.config.schema import HardwareConfig, TrainConfig
from rlx.envs.families import native_obstacle
from rlx.envs.trial import Trial
from rlx.envs.vector.pool import Backend, EnvPool
from rlx.errors import BrokenEnvironment, EnvironmentFault, InputError

_QUICK_STEPS, _QUICK_SECONDS = 15, 0.5
# Roughly what it costs to send a step to a worker and to collect its result.
_HANDOVER_SECONDS = 250e-6


class Findings(NamedTuple):
    """An environment's spaces as the policy sees them, and what its trial showed."""

    observation_space: Space[Any]
    action_space: Space[Any]
    trial: Trial


# A copy can take long to build, so a command checks each environment only once.
_findings: dict[str, Findings] = {}


def quick_check(env: EnvConfig, hardware: HardwareConfig) -> Findings:
    """Try an environment for a few steps, and raise BrokenEnvironment if it cannot train.

    `env.replay=false` takes no step, and `env.adapt=false` ignores a failed trial.
    """
    key = _cache_key(env)
    if key not in _findings:
        steps = _QUICK_STEPS if env.replay else 0
        try:
            _findings[key] = examine(env, hardware, steps, _QUICK_SECONDS, cautious=True)
        except BrokenEnvironment:
            if not isinstance(env, GymConfig) or env.adapt:
                raise
            _findings[key] = examine(env, hardware, 0, 0.0)
        if isinstance(env, GymConfig) and not _findings[key].trial.recipe:
            # Nothing is adapted, so the findings still hold once the recipe has set normalize.obs.
            _findings[_cache_key(replace(env, adapt_images=False))] = _findings[key]
        if isinstance(env, GymConfig) and _findings[key].trial.batch:
            _findings[_cache_key(replace(env, batched=True))] = _findings[key]
    return _findings[key]


def _cache_key(env: EnvConfig) -> str:
    return repr(vars(env) | {"info_keys": None})


def forget_findings() -> None:
    """Clear the cache of `quick_check`. In a notebook, the user's code can change between calls."""
    _findings.clear()


def examine(
    env: EnvConfig, hardware: HardwareConfig, steps: int, seconds: float, *, cautious: bool = False
) -> Findings:
    """Build one copy, run a trial on it, and close it. Raises BrokenEnvironment."""
    steps = steps if family_of(env).is_gymnasium else 0
    try:
        with EnvPool(env, 1, trial_backend(env, hardware)) as envs:
            (trial,) = envs.try_out([0], steps, seconds, cautious)
            return Findings(envs.observation_space, envs.action_space, trial or Trial())
    except (BrokenEnvironment, EnvironmentFault) as error:
        raise BrokenEnvironment(f"{env.name or env.env_id} cannot train. {error}") from None


def is_deterministic(env: EnvConfig, hardware: HardwareConfig) -> bool:
    """Return whether a second spare copy repeats the first, given the same seed and actions."""
    try:
        first = quick_check(env, hardware).trial
        second = examine(env, hardware, first.steps, _QUICK_SECONDS).trial
    except BrokenEnvironment:
        return False
    return all(map(operator.eq, first.checksums, second.checksums))


def initial_state(env: EnvConfig, hardware: HardwareConfig) -> bytes | None:
    """Return the saved state of a spare copy and its wrappers after one reset."""
    with EnvPool(env, 1, trial_backend(env, hardware)) as envs:
        envs.reset([0], [0])
        return envs.save_state([0])[0]


def with_batched_key(config: TrainConfig) -> TrainConfig:
    """Set `env.batched` if the environment turns out to be a batched simulator."""
    env = config.env
    if isinstance(env, GymConfig) and quick_check(env, config.hardware).trial.batch:
        return replace(config, env=replace(env, batched=True))
    return config


def with_success_column(config: TrainConfig) -> TrainConfig:
    """Add `is_success` to a new run's `env.info_keys`, if the environment reports it."""
    env = config.env
    if SUCCESS_KEY in env.info_columns or not family_of(env).is_gymnasium:
        return config
    if not quick_check(env, config.hardware).trial.reports_success:
        return config
    return replace(config, env=replace(env, info_keys=[*env.info_keys, SUCCESS_KEY]))


def trial_backend(env: EnvConfig, hardware: HardwareConfig) -> Backend:
    """Return the back end for spare copies: inline, unless they need a worker."""
    backend = Backend("inline", 1, hardware.timeout, may_isolate=hardware.vec != "inline")
    needs_worker = hardware.vec == "process" or "inline" not in family_of(env).backends
    return replace(backend, kind="process") if needs_worker else backend


def runs_natively(env: EnvConfig, hardware: HardwareConfig, *, has_user_code: bool = False) -> bool:
    """Return whether to step the simulator itself, without an object for each copy.

    Callbacks may ask for those objects, so `auto` keeps them for a run that `has_user_code`.
    """
    family = family_of(env)
    if hardware.vec == "native":
        if obstacle := native_obstacle(env):
            raise InputError(f"hardware.vec=native does not cover {obstacle}. Leave it out.")
        return True
    if hardware.vec != "auto" or family.preferred_backend != "native":
        return False
    wants_objects = (
        family.is_gymnasium and not env.is_batched and (has_user_code or hardware.workers != "auto")
    )
    return not (wants_objects or native_obstacle(env))


def choose_backend(
    env: EnvConfig,
    count: int,
    hardware: HardwareConfig,
    cores: int,
    *,
    may_time: bool = True,
    has_user_code: bool = False,
) -> Backend:
    """Decide where `count` training environments run. All back ends play the same episodes.

    `auto` uses workers if the spare copy's steps are slow enough to pay for them. Without
    `may_time`, it keeps the environments inline unless their family prefers otherwise.
    """
    family = family_of(env)
    workers = min(count, cores if hardware.workers == "auto" else hardware.workers)
    may_isolate = family.is_gymnasium and hardware.vec != "inline" and hardware.workers == "auto"
    inline = Backend("inline", 1, hardware.timeout, hardware.max_restarts, may_isolate=may_isolate)
    in_workers = replace(inline, kind="process", workers=workers)
    if env.is_batched and hardware.vec == "process":
        return replace(in_workers, workers=1)
    if runs_natively(env, hardware, has_user_code=has_user_code):
        return replace(in_workers, kind="native", may_isolate=False)
    if hardware.vec == "inline" or env.is_batched:
        return inline
    if "process" in (hardware.vec, family.preferred_backend):
        return in_workers
    if hardware.workers != "auto":
        return in_workers
    if workers > 1 and may_time:
        seconds_saved = count * (1 - 1 / workers) * _step_seconds(env, hardware)
        if seconds_saved > _HANDOVER_SECONDS * workers:
            return replace(in_workers, trainer_helps=family.trusted)
    return inline


def _step_seconds(env: EnvConfig, hardware: HardwareConfig) -> float:
    return quick_check(env, hardware).trial.step_seconds
