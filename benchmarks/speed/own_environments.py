"""Cheap environments, written as a user would write them."""

import math

import gymnasium as gym
import numpy as np
from gymnasium import spaces

SIDE = 8


class Courier(gym.Env):
    """Fetch a parcel on a grid. Observations are a Dict, and actions MultiDiscrete with masks."""

    def __init__(self):
        place = spaces.Box(0, 1, (2,))
        self.observation_space = spaces.Dict(courier=place, parcel=place, fuel=spaces.Discrete(5))
        self.action_space = spaces.MultiDiscrete([3, 3, 2])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.courier, self.parcel = self.np_random.integers(SIDE, size=(2, 2)).tolist()
        self.fuel = 49
        return self._observe(), {}

    def step(self, action):
        *moves, grabs = action.tolist()
        pairs = zip(self.courier, moves, strict=True)
        self.courier = [min(max(place + move - 1, 0), SIDE - 1) for place, move in pairs]
        self.fuel -= 1
        has_parcel = bool(grabs) and self.courier == self.parcel
        return self._observe(), has_parcel - 0.01, has_parcel or not self.fuel, False, {}

    def action_masks(self):
        x, y = self.courier
        return [x > 0, True, x < SIDE - 1, y > 0, True, y < SIDE - 1, True, True]

    def _observe(self):
        courier, parcel = np.float32([self.courier, self.parcel]) / SIDE
        return {"courier": courier, "parcel": parcel, "fuel": self.fuel // 10}


class Reach(gym.Env):
    """Move a point to a goal, for a reward that comes only there."""

    def __init__(self):
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict({key: spaces.Box(-1, 1, (3,)) for key in keys})
        self.action_space = spaces.Box(-1, 1, (3,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.point, self.goal = self.np_random.uniform(-1, 1, (2, 3)).astype(np.float32)
        return self._observe(), {}

    def step(self, action):
        self.point = np.clip(self.point + 0.1 * action, -1, 1)
        reward = float(self.compute_reward(self.point, self.goal, {}))
        return self._observe(), reward, False, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -(np.linalg.norm(achieved_goal - desired_goal, axis=-1) > 0.1).astype(np.float32)

    def _observe(self):
        point, goal = self.point.copy(), self.goal.copy()
        return {"observation": point, "achieved_goal": point.copy(), "desired_goal": goal}


class Heater(gym.Env):
    """Keep a room at 21 degrees through a day of changing weather."""

    def __init__(self):
        self.observation_space = spaces.Box(-50, 50, (4,))
        self.action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.inside, self.outside, self.time = self.np_random.uniform(15, 25), 5.0, 0
        return self._observe(), {}

    def step(self, action):
        power = (float(action[0]) + 1) / 2
        self.outside += self.np_random.normal(0, 0.3)
        self.inside += 0.05 * (self.outside - self.inside) + 2 * power
        self.time += 1
        return self._observe(), -abs(self.inside - 21) - 0.5 * power, False, False, {}

    def _observe(self):
        phase = 2 * math.pi * self.time / 96
        return np.array([self.inside, self.outside, math.sin(phase), math.cos(phase)], np.float32)


class Swarm(gym.vector.VectorEnv):
    """Many drones in one NumPy array. Each should stay near the origin, and is lost far from it."""

    single_observation_space = spaces.Box(-9, 9, (6,))
    single_action_space = spaces.Box(-1, 1, (3,))

    def __init__(self, num_envs, limit=100, mode="SameStep"):
        self.num_envs, self.limit = num_envs, limit
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode(mode)}
        self.resets_at_once = mode == "SameStep"
        self.state, self.ages = np.zeros((num_envs, 6), np.float32), np.zeros(num_envs, int)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._start(np.ones(self.num_envs, bool))
        self.ages = self.np_random.integers(self.limit, size=self.num_envs)
        self.ended = np.zeros(self.num_envs, bool)
        return self.state, {}

    def step(self, actions):
        self.state[:, 3:] += 0.1 * actions - 0.05 * self.state[:, 3:]
        self.state[:, :3] += 0.1 * self.state[:, 3:]
        self.ages += 1
        if not self.resets_at_once:
            self._start(self.ended)
        distances = np.linalg.norm(self.state[:, :3], axis=1)
        lost, late, info = distances > 3, self.ages >= self.limit, {}
        self.ended = lost | late
        if self.resets_at_once:
            info = {"final_obs": self.state.copy(), "_final_obs": self.ended}
            self._start(self.ended)
        return self.state, 3 - distances, lost, late, info

    def _start(self, mask):
        self.state[mask], self.ages[mask] = self.np_random.uniform(-1, 1, (mask.sum(), 6)), 0


gym.register("Heater-v0", Heater, max_episode_steps=96)
gym.register("Swarm-v0", vector_entry_point=Swarm)
gym.register("Courier-v0", Courier)
gym.register("Reach-v0", Reach, max_episode_steps=50)
