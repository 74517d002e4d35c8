"""Two cheap environments, written as a user would write them."""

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


gym.register("Courier-v0", Courier)
gym.register("Reach-v0", Reach, max_episode_steps=50)
