"""A curriculum: the corridor gets longer each time the agent has mastered it.

From this folder:

    rlx train env=gym env.id=curriculum:Corridor-v0 algo=a2c n_envs=4 total_timesteps=5000 \\
        callbacks.curriculum._target_=curriculum.Curriculum callbacks.curriculum.window=20
"""

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback


class Corridor(gym.Env):
    """Walk to the right end, with three steps to spare."""

    def __init__(self, length=2):
        self.length = length
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._left, self._time = self.length, self.length + 3
        return np.float32([self._left / 10]), {}

    def step(self, action):
        self._left += -1 if action == 1 else 1
        self._time -= 1
        arrived = self._left == 0
        over, info = arrived or self._time == 0, {"is_success": arrived}
        return np.float32([self._left / 10]), float(arrived), over, False, info


class Curriculum(BaseCallback):
    """Lengthens the corridor when nine in ten of the last `window` episodes arrived."""

    def __init__(self, window=20, longest=10):
        super().__init__()
        self.window, self.longest = window, longest
        self.length, self.results = 2, []

    def _on_step(self):
        ended = [info for info in self.locals["infos"] if "episode" in info]
        self.results = [*self.results, *(info["is_success"] for info in ended)][-self.window :]
        if sum(self.results) >= 0.9 * self.window and self.length < self.longest:
            self.length, self.results = self.length + 1, []
            # rlx notes this call, and makes it again when it rebuilds the environments.
            self.training_env.set_attr("length", self.length)
        self.logger.record("curriculum/length", self.length)
        return True

    def state_dict(self):
        return {"length": self.length, "results": self.results}

    def load_state_dict(self, state):
        self.length, self.results = state["length"], state["results"]


gym.register("Corridor-v0", Corridor)
