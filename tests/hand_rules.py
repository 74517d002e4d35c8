"""A task whose best rule is known, and rules for it as people write them."""

from typing import ClassVar

import gymnasium as gym
import numpy as np


class Echo(gym.Env):
    """Shows a number from 10 to 20, and charges the distance of the action from it."""

    observation_space = gym.spaces.Box(10, 20, (1,))
    action_space = gym.spaces.Box(0, 30, (1,))

    def __init__(self, bonus=0.0, length=4):
        self.bonus, self.length = bonus, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age, self.shown = 0, np.zeros(1, np.float32)
        return self.show(), {}

    def show(self):
        self.shown[:] = self.np_random.uniform(10, 20)  # the same array each time
        return self.shown

    def step(self, action):
        miss = abs(float(action[0]) - float(self.shown[0]))
        self.age += 1
        info = {"miss": miss, "clock": {"age": self.age}, "note": "=text", "lock": lambda: None}
        return self.show(), self.bonus - miss, False, self.age >= self.length, info


gym.register("Echo-v0", Echo, disable_env_checker=True)


class Twice(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


def echo(observation):
    return observation


def zero(observation):
    return 0


def noisy(observation):
    return np.random.uniform(0, 30)


def broken(observation):
    return observation[7]


class Counter:
    """Misses by the number of steps that its episode has had."""

    def reset(self):
        self.steps = 0

    def __call__(self, observation):
        self.steps += 1
        return observation + self.steps - 1


class WalkCounter(Counter):
    """For simulators.Walks, whose observations hold the step of the episode."""

    was_in_step: ClassVar[list] = []

    def __call__(self, observation):
        self.was_in_step.append(observation[1] == self.steps)
        self.steps += 1
        return 0.0
