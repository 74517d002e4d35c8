"""One small task, in any units."""

import gymnasium as gym
import numpy as np


class Slider(gym.Env):
    """Push a point towards a target. The arguments change only the units that it shows."""

    def __init__(self, seen=1.0, shift=0.0, pay=1.0, reach=1.0, center=0.0, kind="box"):
        self.seen, self.shift, self.pay, self.reach, self.center = seen, shift, pay, reach, center
        self.kind, numbers = kind, gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
        if kind == "dict":
            parts = {"point": numbers, "target": numbers, "side": gym.spaces.Discrete(2)}
            self.observation_space = gym.spaces.Dict(parts)
        self.action_space = gym.spaces.Box(center - reach, center + reach, (1,))
        if kind == "discrete":
            self.action_space = gym.spaces.Discrete(3)

    def show(self, point, target):
        shown = np.array([point, target]) * self.seen + self.shift
        if self.kind == "dict":
            return {"point": shown[:1], "target": shown[1:], "side": int(target > 0)}
        return shown

    def push(self, action):
        if self.kind == "discrete":
            return int(action) - 1
        return (float(action[0]) - self.center) / self.reach

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock, (self.point, self.target) = 0, self.np_random.uniform(-1, 1, 2)
        return self.show(self.point, self.target), {}

    def step(self, action):
        self.clock, self.point = self.clock + 1, self.point + 0.3 * self.push(action)
        reward = -abs(self.point - self.target) * self.pay
        return self.show(self.point, self.target), reward, False, self.clock >= 10, {}


class Camera(gym.Env):
    """Pays for naming the bright half of a picture. It may show a temperature too."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, is_dict=False):
        self.is_dict, self.observation_space = (
            is_dict,
            gym.spaces.Box(0, 255, (36, 36, 1), np.uint8),
        )
        if is_dict:
            parts = {"view": self.observation_space, "kelvin": gym.spaces.Box(0, 999, (1,))}
            self.observation_space = gym.spaces.Dict(parts)

    def look(self):
        self.side, view = self.np_random.integers(2), np.zeros((36, 36, 1), np.uint8)
        view[:, 18 * self.side :][:, :18] = 200
        kelvin = np.float32([self.np_random.normal(300)])
        return {"view": view, "kelvin": kelvin} if self.is_dict else view

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return self.look(), {}

    def step(self, action):
        self.clock, reward = self.clock + 1, 1000.0 * (action == self.side)
        return self.look(), reward, False, self.clock >= 5, {}


gym.register("Slider-v0", Slider)
gym.register("Camera-v0", Camera)
