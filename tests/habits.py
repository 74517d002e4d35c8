"""Environments, wrappers and networks with the habits of real ones: hidden state, global draws."""

import random
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

# Drawn as the module is imported, as a maze's layout might be.
OFFSET = np.random.rand()


class Base(gym.Env):
    """Pays 1 for each of ten steps. Its spaces are the class's, and it samples from one."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(2)
    length = 10

    def __init__(self, render_mode=None):
        self.render_mode, self.episodes = render_mode, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes, self.age = self.count_episode(), 0
        return self.observe(), {}

    def step(self, action):
        self.age += 1
        reward = self.reward(action)
        return self.observe(), reward, self.age >= self.length, False, {}

    def render(self):
        return np.full((16, 16, 3), 20 * self.age, np.uint8)

    def count_episode(self):
        return 0

    def observe(self):
        return self.observation_space.sample()

    def reward(self, action):
        return 1.0


class Global(Base):
    """Draws from every global generator: as it is built, and at each step. It counts episodes."""

    def __init__(self):
        super().__init__()
        self.scale, self.resets = random.random() + np.random.rand() + OFFSET, 0

    def reset(self, **keywords):
        self.resets += 1
        return super().reset(**keywords)

    def reward(self, action):
        draws = random.gauss() + np.random.normal() + self.action_space.sample()
        return float(self.scale * draws)


class Hardening(Base):
    """Its prize grows every `every` episodes, which no observation shows."""

    def __init__(self, every=20):
        super().__init__()
        self.every = every

    def count_episode(self):
        return self.episodes + 1

    def reward(self, action):
        return float(self.age == self.length) * (1 + self.episodes // self.every)


class OffCentre(Base):
    """One decision, on a reading of 999 or 1001, which only a normalised policy can make."""

    observation_space = gym.spaces.Box(0, 2000, (1,))
    length = 1

    def observe(self):
        self.is_high = self.np_random.random() < 0.5
        return np.float32([999 + 2 * self.is_high])

    def reward(self, action):
        return float(action == self.is_high)


class Orders(Base):
    """Each step leaves a line in a file."""

    def __init__(self, delay=0.0):
        super().__init__()
        self.delay = delay

    def reward(self, action):
        time.sleep(self.delay if Path("slow").exists() else 0)
        with open("orders.txt", "a") as file:
            print(action, file=file)
        return 1.0


class Chatty(Base):
    def reward(self, action):
        print("a line " * 50)
        print("another", file=sys.stderr)
        return 1.0


class Hanging(Base):
    """Hangs once, in rank 1 or `anywhere`: as it is built or at its third reset, asleep or busy."""

    def __init__(self, place, busy=False, anywhere=False):
        super().__init__()
        self.place, self.busy, self.anywhere, self.resets = place, busy, anywhere, 0
        self.hang_in("__init__")

    def reset(self, **keywords):
        self.resets += 1
        if self.resets == 3:
            self.hang_in("reset")
        return super().reset(**keywords)

    def hang_in(self, place):
        is_here = self.anywhere or ("rank_process" in sys.argv[0] and sys.argv[2] == "1")
        if place == self.place and is_here and not Path("has hung").exists():
            Path("has hung").touch()
            while True:
                self.observe() if self.busy else time.sleep(1000)


class WarmUp(gym.Wrapper):
    """Takes three steps inside its reset."""

    def reset(self, **keywords):
        self.env.reset(**keywords)
        for _ in range(3):
            observation, *_, info = self.env.step(0)
        return observation, info


class Skipping(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


for env_class in Base, Global, Hardening, OffCentre, Orders, Chatty, Hanging:
    gym.register(f"Habits{env_class.__name__}-v0", env_class, disable_env_checker=True)
