"""rlx's model and environments with no logs, checks, journal or checkpoints.

bare_loop.py CASE [key=value...]
"""

import sys

import numpy as np
import torch
from speed.cases import CASES
from speed.environment_alone import configure, make_env
from speed.stopwatch import pause_every

from rlx.agents.build import build_model
from rlx.agents.iteration import Iterations
from rlx.agents.threads import best_threads, use_threads
from rlx.envs.batch import Step
from rlx.envs.games import Episode, Games
from rlx.system.cores import available_cores


class UnwatchedGames(Games):
    def step(self, actions: np.ndarray) -> tuple[Step, list[Episode]]:
        return self.pool.step(actions, {}), []


if __name__ == "__main__":
    case = CASES[sys.argv[1]]
    config = configure(case, *sys.argv[2:])
    model = build_model(config, make_env(config, UnwatchedGames), torch.device("cpu"))
    use_threads(best_threads(model, available_cores()))
    pause_every(case.window)
    iterations = Iterations(model, 10_000_000)
    iterations.start_episodes()
    while True:
        iterations.collect()
        iterations.update()
