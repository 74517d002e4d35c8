"""Choosing where environments run, by timing them."""

import contextlib
import logging
import statistics
import time
from dataclasses import replace

import numpy as np

from rlx.config.environments import AtariConfig, DoomConfig, EnvConfig, GymConfig
from rlx.config.schema import HardwareConfig
from rlx.envs.backend import Backend
from rlx.envs.factory import make_env
from rlx.envs.pool import EnvPool
from rlx.errors import RunError

# Handing a step to workers and collecting their answers costs several times more on one machine
# than on another. Timing it means starting workers, so only a saving between these calls for it.
_QUICK_HANDOVER_SECONDS = 300e-6
_SLOW_HANDOVER_SECONDS_PER_WORKER = 1.5e-3
# In training, workers have gone to sleep by the next step, and their answers are longer.
_HANDOVER_MARGIN = 1.5
_TRIAL_STEPS = 15
_TRIAL_HANDOVERS = 50

log = logging.getLogger(__name__)


def choose_backend(env: EnvConfig, count: int, hardware: HardwareConfig, cores: int) -> Backend:
    """Every back end plays the same games, so the choice never changes a result."""
    workers = min(count, cores if hardware.workers == "auto" else hardware.workers)
    inline = Backend("inline", 1, hardware.timeout, hardware.max_restarts)
    in_workers = replace(inline, kind="process", workers=workers)
    if hardware.vec == "inline":
        return inline
    if hardware.vec == "native" or (hardware.vec == "auto" and isinstance(env, AtariConfig)):
        return replace(in_workers, kind="native")
    if hardware.vec == "process" or hardware.workers != "auto" or isinstance(env, DoomConfig):
        return in_workers
    # MuJoCo's own tasks need no worker to contain them.
    shared = replace(in_workers, trainer_helps=env.family == "mujoco")
    return shared if workers > 1 and _sharing_pays(env, count, shared) else inline


def _sharing_pays(env: EnvConfig, count: int, backend: Backend) -> bool:
    saving = count * (1 - 1 / backend.workers) * _step_seconds(env)
    if saving < _QUICK_HANDOVER_SECONDS:
        return False
    if saving > _SLOW_HANDOVER_SECONDS_PER_WORKER * backend.workers:
        return True
    return saving > _HANDOVER_MARGIN * _handover_seconds(backend)


def _step_seconds(config: EnvConfig) -> float:
    """Time the environment alone: a batch's own work is not shared out, and can be as much."""
    seconds: list[float] = []
    try:
        with contextlib.closing(make_env(config)) as env:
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


def _handover_seconds(backend: Backend) -> float:
    """Time real workers on a game that takes next to no time itself."""
    game, seconds = GymConfig(family="gym", id="CartPole-v1"), []
    actions = np.zeros(backend.workers, np.int64)
    try:
        with contextlib.closing(EnvPool(game, backend.workers, backend)) as pool:
            pool.reset(dict.fromkeys(range(backend.workers), 0))
            for _ in range(_TRIAL_HANDOVERS):
                start = time.perf_counter()
                pool.step(actions, {})
                seconds.append(time.perf_counter() - start)
    except RunError as error:
        log.warning("Workers failed their trial, so the environments run inline. %s", error)
        return float("inf")
    return statistics.median(seconds)
