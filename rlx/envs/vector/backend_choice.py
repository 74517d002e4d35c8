"""Choosing where environments run, by timing them."""

from dataclasses import replace

from rlx.config.environments import EnvConfig, family_of
from rlx.config.schema import HardwareConfig
from rlx.envs.checks.quick import quick_check
from rlx.envs.vector.backend import Backend

# About what it costs to hand a step to a worker and to collect its answer.
_HANDOVER_SECONDS = 250e-6


def choose_backend(
    env: EnvConfig, count: int, hardware: HardwareConfig, cores: int, *, may_time: bool = True
) -> Backend:
    """Decide where `count` training environments run. All back ends play the same episodes.

    Without `may_time`, `auto` keeps environments inline if it can.
    """
    family = family_of(env)
    workers = min(count, cores if hardware.workers == "auto" else hardware.workers)
    is_free = family.is_gymnasium and hardware.vec != "inline" and hardware.workers == "auto"
    inline = Backend("inline", 1, hardware.timeout, hardware.max_restarts, may_isolate=is_free)
    in_workers = replace(inline, kind="process", workers=workers)
    kind = family.preferred_backend if hardware.vec == "auto" else hardware.vec
    if kind is not None:
        return inline if kind == "inline" else replace(in_workers, kind=kind)
    if hardware.workers != "auto":
        return in_workers
    seconds = _step_seconds(env, hardware) if workers > 1 and may_time else 0.0
    pays = count * (1 - 1 / workers) * seconds > _HANDOVER_SECONDS * workers
    return replace(in_workers, trainer_helps=family.trusted) if pays else inline


def _step_seconds(env: EnvConfig, hardware: HardwareConfig) -> float:
    """Of the environment alone, since only its own work is spread over workers."""
    return quick_check(env, hardware).trial.step_seconds
