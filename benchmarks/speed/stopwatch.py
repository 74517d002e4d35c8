"""Times any program that steps an SB3 VecEnv, from inside its process, in the same way."""

import sys
import time
from typing import Any

MARK = "stopwatch:"


def pause_every(window: int) -> None:
    """Before the first step and after each `window` agent steps, print the seconds since the
    last pause and wait for a line on stdin. Contestants thus take turns on the same cores."""
    from stable_baselines3.common.vec_env import VecEnv

    step, steps, start = VecEnv.step, 0, time.perf_counter()

    def timed_step(env: VecEnv, actions: Any) -> Any:
        nonlocal steps, start
        if steps % window == 0:
            print(MARK, time.perf_counter() - start, flush=True)
            if not sys.stdin.readline():
                sys.exit("The benchmark has gone.")
            start = time.perf_counter()
        steps += env.num_envs
        return step(env, actions)

    VecEnv.step = timed_step  # type: ignore[method-assign, assignment]
