"""A task that needs both memory and masks, and user code that trains on it."""

from pathlib import Path

import gymnasium as gym
import numpy as np
from sb3_contrib import RecurrentPPO
from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback


class Doors(gym.Env):
    """The first observation shows a colour. Two steps later, a door of that colour pays 1.

    Each of the two colours has three doors, of which one is open. Only the masks show which, and
    trying a shut door is an error. Without memory, the best mean return is 0.5.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012

    def __init__(self, kind="Discrete", render_mode=None):
        self.observation_space = gym.spaces.Box(-1, 1, (2,), np.float32)
        self.action_space = {
            "Discrete": gym.spaces.Discrete(6),
            "MultiDiscrete": gym.spaces.MultiDiscrete([6, 6]),
            "MultiBinary": gym.spaces.MultiBinary(3),
        }[kind]
        self.render_mode = render_mode

    def action_masks(self):
        return np.tile(self._is_open, 2 if self.action_space.shape == (2,) else 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._colour, self._age = self.np_random.integers(2), 0
        return self._observe(), {}

    def step(self, action):
        doors = np.ravel(action).astype(int)
        if isinstance(self.action_space, gym.spaces.MultiBinary):
            doors = doors + np.arange(0, 6, 2)
        if not self._is_open[doors].all():
            Path("illegal action").touch()
            raise ValueError("illegal action")
        self._age += 1
        is_last = self._age == 3
        reward = float(is_last and doors[0] // 3 == self._colour)
        return self._observe(), reward, is_last, False, {}

    def render(self):
        return np.full((16, 16, 3), 50 * self._age, np.uint8)

    def _observe(self):
        if isinstance(self.action_space, gym.spaces.MultiBinary):
            self._is_open = np.arange(6) != self.np_random.integers(6)
        else:
            self._is_open = np.isin(
                np.arange(6), self.np_random.integers(3, size=2) + np.array([0, 3])
            )
        return np.float32([0 if self._age else 2 * self._colour - 1, self._age / 3])


class OwnLoop(RecurrentPPO):
    def learn(self, *arguments, **keywords):
        return super().learn(*arguments, **keywords)


def masked_evaluation():
    return MaskableEvalCallback(Doors(), eval_freq=20, n_eval_episodes=5, warn=False, verbose=0)


gym.register("Doors-v0", Doors)
