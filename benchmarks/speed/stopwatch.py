"""Times any program that steps an SB3 VecEnv, from inside its process, in the same way."""

import os
import sys
import time
from typing import Any

MARK = "stopwatch:"
# Set, it takes the place of every case's own window.
WINDOW_VARIABLE = "RLX_BENCHMARK_WINDOW"


def pause_every(window: int) -> None:
    """Before the first step and after each `window` agent steps, print the seconds since the
    last pause and wait for a line on stdin. Contestants thus take turns on the same cores."""
    from stable_baselines3.common.vec_env import VecEnv

    window = int(os.environ.get(WINDOW_VARIABLE, window))
    step, steps, start, paused = VecEnv.step, 0, time.perf_counter(), 0.0
    monotonic = time.monotonic
    # What a program does every so many seconds should not fall due while it waits its turn.
    time.monotonic = lambda: monotonic() - paused

    def timed_step(env: VecEnv, actions: Any) -> Any:
        nonlocal steps, start, paused
        if steps % window == 0:
            end = time.perf_counter()
            print(MARK, end - start, flush=True)
            if not sys.stdin.readline():
                sys.exit("The benchmark has gone.")
            start = time.perf_counter()
            paused += start - end
        steps += env.num_envs
        return step(env, actions)

    VecEnv.step = timed_step  # type: ignore[method-assign, assignment]
