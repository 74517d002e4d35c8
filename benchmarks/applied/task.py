"""What the applied tasks have in common."""

from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym
import numpy as np


def measurements(count: int) -> gym.spaces.Box:
    return gym.spaces.Box(-np.inf, np.inf, (count,))


def clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


class Task(gym.Env[Any, Any], ABC):
    """An environment with a rule to beat."""

    kind: str  # the field that it is from, and what makes it hard
    gains: tuple[float, ...] = ()  # the rule's constants, found by a coordinate search
    horizon = 200
    is_over = False

    @abstractmethod
    def start(self) -> None:
        """Draw the first state of an episode."""

    @abstractmethod
    def advance(self, action: Any) -> float:
        """Apply an action, and return the reward. Set `is_over` to end the episode."""

    @abstractmethod
    def observe(self) -> Any:
        """Return the observation."""

    @abstractmethod
    def rule(self, observation: Any) -> Any:
        """Return the rule's action. It reads no state but the observations of this episode."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.time, self.is_over = 0, False
        self.start()
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.time += 1
        reward = self.advance(action)
        return self.observe(), reward, self.is_over, self.time >= self.horizon, {}
