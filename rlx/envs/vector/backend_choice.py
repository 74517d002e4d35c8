"""Choosing where environments run, by timing them."""

import contextlib
import statistics
import time
from dataclasses import replace
from typing import Any

from gymnasium import Space

from rlx.config.environments import EnvConfig, family_of
from rlx.config.schema import HardwareConfig
from rlx.envs.registry import family_module
from rlx.envs.vector.backend import Backend
from rlx.envs.vector.pool import EnvPool

# About what it costs to hand a step to a worker and to collect its answer.
_HANDOVER_SECONDS = 250e-6
_TRIAL_STEPS = 15


def choose_backend(
    env: EnvConfig, count: int, hardware: HardwareConfig, cores: int, *, may_time: bool = True
) -> Backend:
    """Decide where `count` training environments run. All back ends play the same episodes.

    Without `may_time`, `auto` takes no trial steps, and keeps environments inline if it can.
    """
    family = family_of(env)
    workers = min(count, cores if hardware.workers == "auto" else hardware.workers)
    inline = Backend("inline", 1, hardware.timeout, hardware.max_restarts)
    in_workers = replace(inline, kind="process", workers=workers)
    kind = family.preferred_backend if hardware.vec == "auto" else hardware.vec
    if kind is not None:
        return inline if kind == "inline" else replace(in_workers, kind=kind)
    if hardware.workers != "auto":
        return in_workers
    saving = count * (1 - 1 / workers) * _step_seconds(env) if workers > 1 and may_time else 0.0
    pays = saving > _HANDOVER_SECONDS * workers
    return replace(in_workers, trainer_helps=family.trusted) if pays else inline


def _step_seconds(config: EnvConfig) -> float:
    """Time the environment alone, since only its own work is spread over workers."""
    seconds: list[float] = []
    try:
        with contextlib.closing(family_module(config).make_env(config)) as env:
            env.action_space.seed(0)
            env.reset(seed=0)
            for action in [env.action_space.sample() for _ in range(_TRIAL_STEPS)]:
                start = time.perf_counter()
                _, _, terminated, truncated, _ = env.step(action)
                seconds.append(time.perf_counter() - start)
                if sum(seconds) > 0.2:
                    break
                if terminated or truncated:
                    env.reset()
    except Exception:
        # Training will meet the same fault and report it; a worker contains it best.
        return float("inf")
    return statistics.median(seconds)


def read_spaces(env: EnvConfig, hardware: HardwareConfig) -> tuple[Space[Any], Space[Any]]:
    """An environment's observation space and action space, from one copy that is then closed."""
    with contextlib.closing(EnvPool(env, 1, trial_backend(env, hardware))) as pool:
        return pool.observation_space, pool.action_space


def trial_backend(env: EnvConfig, hardware: HardwareConfig) -> Backend:
    """Where to build environments that are only looked at: inline, unless they need a worker."""
    contained = hardware.vec == "process" or "inline" not in family_of(env).backends
    return Backend("process" if contained else "inline", 1, hardware.timeout)
