"""A task that is learnt in seconds, unless it is given one of the faults that keep it from that."""

import gymnasium as gym
import numpy as np


class Reach(gym.Env):
    """Shows a target, and pays for an action near it."""

    def __init__(self, offset=0.0, pay=1.0, bound=1.0, is_late=False):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = gym.spaces.Box(-bound, bound, (1,))
        self.offset, self.pay, self.bound, self.is_late = offset, pay, bound, is_late

    def observe(self):
        self.previous, self.target = self.target, self.np_random.uniform(-0.5, 0.5)
        return np.float32([self.offset + self.target])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock, self.target = 0, 0.0
        return self.observe(), {}

    def step(self, action):
        self.clock += 1
        reward = -abs(float(action[0]) / self.bound - self.target)
        if self.is_late:  # What counts is the target that it showed a step earlier.
            reward = self.previous * np.sign(action[0])
        return self.observe(), self.pay * reward, self.clock >= 5, False, {}


class Corridor(gym.Env):
    """Pays for reaching its far end, which random steps do not. It may pay for each step too."""

    observation_space, action_space = gym.spaces.Box(0, 20, (1,)), gym.spaces.Discrete(8)

    def __init__(self, pays_progress=False):
        self.pays_progress = pays_progress

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return np.float32([0]), {}

    def step(self, action):
        before, self.place = self.place, max(self.place + (1 if action == 3 else -1), 0)
        reward = (self.place == 20) + self.pays_progress * 0.01 * (self.place - before)
        return np.float32([self.place]), reward, self.place == 20, False, {}


gym.register("Corridor-v0", Corridor, max_episode_steps=22)
gym.register("Reach-v0", Reach)
