"""Times any program that steps environments, from inside its process, in the same way."""

import importlib
import os
import sys
import time
from typing import Any

MARK = "stopwatch:"
# Set, it takes the place of every case's own window.
WINDOW_VARIABLE = "RLX_BENCHMARK_WINDOW"


def pause_rlx_every(window: int) -> None:
    """Time rlx's training environments, whose fast paths do not call SB3's `step`."""
    pause_every(window, importlib.import_module("rlx.envs.vec_env").TrainingVecEnv, "_step")


def pause_every(window: int, stepper: Any = None, method: str = "step") -> None:
    """Before the first step and after each `window` agent steps, print the seconds since the
    last pause and wait for a line on stdin. Contestants thus take turns on the same cores.

    Steps are calls of a `method` of the class `stepper`, or else of SB3's VecEnv."""
    stepper = stepper or importlib.import_module("stable_baselines3.common.vec_env").VecEnv
    window = int(os.environ.get(WINDOW_VARIABLE, window))
    step, steps, start, paused = getattr(stepper, method), 0, time.perf_counter(), 0.0
    monotonic = time.monotonic
    # What a program does every so many seconds should not fall due while it waits its turn.
    time.monotonic = lambda: monotonic() - paused

    def timed_step(env: Any, actions: Any) -> Any:
        nonlocal steps, start, paused
        if steps % window == 0:
            end = time.perf_counter()
            print(MARK, end - start, flush=True)
            if not sys.stdin.readline():
                sys.exit("The benchmark has gone.")
            start = time.perf_counter()
            paused += start - end
        steps += getattr(env, "num_envs", 1)
        return step(env, actions)

    setattr(stepper, method, timed_step)
