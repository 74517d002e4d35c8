"""The user's code that the stored runs name. A resume checks its source, so never edit it."""

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback


class Decaying(PPO):
    def __init__(self, *args, decay=0.5, gamma=0.8, **kwargs):
        super().__init__(*args, gamma=gamma, **kwargs)
        self.decay = decay

    def train(self):
        self.ent_coef *= self.decay
        super().train()

    def state_dict(self):
        return {"ent_coef": self.ent_coef}

    def load_state_dict(self, state):
        self.ent_coef = state["ent_coef"]


class Counting(BaseCallback):
    count = 0

    def _on_step(self):
        self.count += 1
        self.logger.record("count", self.count)
        return True

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Heater(gym.Env):
    observation_space = gym.spaces.Box(0, 400, (2,))
    action_space = gym.spaces.Box(100, 200, (1,))

    def __init__(self, length=7):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def observe(self):
        return np.float32([300 + self.np_random.uniform(), self.time])

    def step(self, action):
        self.time += 1
        return self.observe(), -abs(float(action[0]) - 170), False, self.time >= self.length, {}


gym.register("StoredHeater-v0", Heater)
