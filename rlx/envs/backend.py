"""Choosing where environments run."""

import contextlib
import statistics
import time
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rlx.config.environments import AtariConfig, DoomConfig, EnvConfig
from rlx.config.schema import HardwareConfig
from rlx.envs.factory import make_batch

# About what it costs to hand a step to workers and collect their answers.
_ROUND_TRIP_SECONDS = 300e-6
_TRIAL_STEPS = 15


@dataclass(frozen=True)
class Backend:
    kind: Literal["inline", "process", "native"] = "inline"
    workers: int = 1  # processes, or the emulator's threads
    timeout: float = 120.0
    max_restarts: int = 0
    trainer_helps: bool = False  # the trainer takes one worker's place, in place of waiting

    def __str__(self) -> str:
        if self.trainer_helps:
            return f"shared by the trainer and {self.workers - 1} worker{'s' * (self.workers > 2)}"
        return {
            "inline": "inline",
            "process": f"in {self.workers} worker process{'es' * (self.workers > 1)}",
            "native": f"native on {self.workers} thread{'s' * (self.workers > 1)}",
        }[self.kind]


def choose_backend(env: EnvConfig, count: int, hardware: HardwareConfig, cores: int) -> Backend:
    """Every back end plays the same games, so the choice never changes a result."""
    workers = min(count, cores if hardware.workers == "auto" else hardware.workers)
    kind: Literal["inline", "process", "native"]
    trainer_helps = False
    if hardware.vec != "auto":
        kind = hardware.vec
    elif isinstance(env, AtariConfig):
        kind = "native"
    elif isinstance(env, DoomConfig) or hardware.workers != "auto":
        kind = "process"
    else:
        parallel_share = 1 - 1 / workers
        pays = workers > 1 and count * parallel_share * _step_seconds(env) > _ROUND_TRIP_SECONDS
        kind = "process" if pays else "inline"
        # MuJoCo's own tasks need no worker to contain them.
        trainer_helps = pays and env.family == "mujoco"
    workers = 1 if kind == "inline" else workers
    return Backend(kind, workers, hardware.timeout, hardware.max_restarts, trainer_helps)


def _step_seconds(env: EnvConfig) -> float:
    seconds: list[float] = []
    try:
        with contextlib.closing(make_batch(env, 1)) as batch:
            _, actions = batch.spaces()
            actions.seed(0)
            batch.reset({0: 0})
            while len(seconds) < _TRIAL_STEPS and sum(seconds) < 0.2:
                action = np.array([actions.sample()])
                start = time.perf_counter()
                batch.step(action, {})
                seconds.append(time.perf_counter() - start)
    except Exception:
        # Training will meet the same fault and report it; a worker contains it best.
        return float("inf")
    return statistics.median(seconds)
