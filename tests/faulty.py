"""A task that is learnt in seconds, unless it is given one of the faults that keep it from that."""

import gymnasium as gym
import numpy as np


class Reach(gym.Env):
    """Shows a target, and pays for an action near it."""

    def __init__(self, offset=0.0, pay=1.0, bound=1.0, is_blind=False):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = gym.spaces.Box(-bound, bound, (1,))
        self.offset, self.pay, self.bound, self.is_blind = offset, pay, bound, is_blind

    def observe(self):
        self.target = self.np_random.uniform(-0.5, 0.5)
        return np.float32([self.offset + self.target * (not self.is_blind)])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return self.observe(), {}

    def step(self, action):
        self.clock += 1
        reward = -abs(float(action[0]) / self.bound - self.target)
        if self.is_blind:
            reward = self.target * np.sign(action[0])
        return self.observe(), self.pay * reward, self.clock >= 5, False, {}


gym.register("Reach-v0", Reach)
