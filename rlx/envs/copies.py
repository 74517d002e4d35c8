"""Finding out whether many copies of an environment are cheap and safe."""

import time
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlx.config.environments import EnvConfig
from rlx.config.schema import HardwareConfig
from rlx.envs.quick_check import quick_check, trial_backend
from rlx.envs.trial import BuildCost, random_action
from rlx.envs.vector.base import Observation, VectorEnv, arrays_in
from rlx.envs.vector.pool import EnvPool
from rlx.errors import EnvironmentFault

_SLOW_SECONDS, _SURELY_SLOW_SECONDS = 0.25, 1.0  # to build one copy
_LARGE_BYTES = 100e6
# The limits of the search for the end of an episode.
_MAX_STEPS, _MAX_SECONDS = 2_000, 3.0
_DOES_NOT_REPEAT = "a seed does not repeat its episodes"


class Copies(NamedTuple):
    """What two copies of an environment have shown."""

    obstacle: str | None = None  # why a run should have only one
    episode_length: int | None = None  # of a random episode, if one ended


def examine_copies(env: EnvConfig, hardware: HardwareConfig) -> Copies:
    """Build two copies and play them side by side, unless the quick check speaks against it."""
    trial = quick_check(env, hardware).trial
    if trial.batch:
        return Copies(episode_length=trial.batch.episode_length)
    if not env.replay:
        return Copies("env.replay is false")
    if not trial.repeats:
        return Copies(_DOES_NOT_REPEAT)
    # The first copy may have paid for imports or caches, which the others do not.
    first = trial.build_cost
    if not first.has_imported and (obstacle := _cost_obstacle(first, _SURELY_SLOW_SECONDS)):
        return Copies(obstacle)
    try:
        with EnvPool(env, 2, replace(trial_backend(env, hardware), may_isolate=False)) as envs:
            (last,) = envs.try_out([1], 0, 0.0, False)
            assert last is not None
            # One slow build may be the fault of a busy machine.
            cost = last.build_cost._replace(seconds=min(first.seconds, last.build_cost.seconds))
            if obstacle := _cost_obstacle(cost, _SLOW_SECONDS):
                return Copies(obstacle)
            return _play_side_by_side(envs, trial.has_masks)
    except EnvironmentFault:
        return Copies("two copies failed in one process")


def _cost_obstacle(cost: BuildCost, slow_seconds: float) -> str | None:
    if cost.bytes > _LARGE_BYTES:
        return "it takes much memory"
    return "it is slow to build" if cost.seconds > slow_seconds else None


def _play_side_by_side(envs: VectorEnv, has_masks: bool) -> Copies:
    """Give both copies one seed and the same actions. They differ if they share any state, too."""
    envs.action_space.seed(0)
    observations, deadline = envs.reset([0, 1], [0, 0]), time.monotonic() + _MAX_SECONDS
    for length in range(1, _MAX_STEPS + 1):
        mask = envs.env_method([0], "action_masks")[0] if has_masks else None
        step = envs.step(np.array([random_action(envs.action_space, mask)] * 2))
        if not all(map(_has_equal_rows, [observations, step.rewards, step.game_over])):
            return Copies(f"{_DOES_NOT_REPEAT} in a second copy")
        if step.game_over[0]:
            return Copies(episode_length=length)
        if time.monotonic() > deadline:
            break
        observations = step.observations
    return Copies()


def _has_equal_rows(batch: Observation) -> bool:
    return all(np.array_equal(*array) for array in arrays_in(batch))
