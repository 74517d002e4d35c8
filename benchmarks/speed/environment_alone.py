"""The ceiling: rlx's environments under random actions, with no agent. environment_alone.py CASE"""

import itertools
import sys

import numpy as np
from speed.cases import CASES, Case
from speed.stopwatch import pause_rlx_every

from rlx.config import resolve
from rlx.config.schema import TrainConfig
from rlx.envs.quick_check import choose_backend, with_batched_key
from rlx.envs.tracker import EpisodeTracker
from rlx.envs.vec_env import TrainingVecEnv
from rlx.system.resources import available_cores


def configure(case: Case, *overrides: str) -> TrainConfig:
    return with_batched_key(resolve([*case.overrides, *overrides]))


def make_env(
    config: TrainConfig, tracker_class: type[EpisodeTracker] = EpisodeTracker
) -> TrainingVecEnv:
    backend = choose_backend(config.env, config.n_envs, config.hardware, available_cores())
    tracker = tracker_class(config.env, config.n_envs, backend, seed=config.seed)
    return TrainingVecEnv(tracker, lambda episodes: None)


if __name__ == "__main__":
    case = CASES[sys.argv[1]]
    env = make_env(configure(case))
    env.action_space.seed(0)
    count = min(997, 20_000 // case.n_envs)
    actions = [
        np.array([env.action_space.sample() for _ in range(case.n_envs)]) for _ in range(count)
    ]
    pause_rlx_every(case.window)
    env.reset()
    for action in itertools.cycle(actions):
        env.step_arrays(action)
