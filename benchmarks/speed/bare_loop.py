"""rlx's agent and environments with no logs, checks, journal or checkpoints.

bare_loop.py CASE [key=value...]
"""

import sys

import numpy as np
import torch
from speed.cases import CASES
from speed.environment_alone import configure, make_env
from speed.stopwatch import pause_rlx_every

from rlx.algorithms.building import build_agent
from rlx.algorithms.resources import best_threads, use_threads
from rlx.envs.tracker import Episode, EpisodeTracker
from rlx.envs.vector.base import Step
from rlx.system.resources import available_cores, keep_freed_memory


class NoTracking(EpisodeTracker):
    def step(self, actions: np.ndarray) -> tuple[Step, list[Episode]]:
        return self.envs.step(actions), []


if __name__ == "__main__":
    case = CASES[sys.argv[1]]
    config = configure(case, *sys.argv[2:])
    agent = build_agent(config, make_env(config, NoTracking), torch.device("cpu"))
    pause_rlx_every(case.window)
    agent.set_up(10_000_000)
    agent.reset_episodes()
    keep_freed_memory()
    with use_threads(best_threads(agent.model, available_cores())):
        while True:
            agent.collect()
            agent.update()
