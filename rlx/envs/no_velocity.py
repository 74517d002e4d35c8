"""Registers the classic tasks with their velocities hidden, on which RL Zoo tuned recurrent PPO."""

from typing import Any

import gymnasium as gym
import numpy as np

# The positions of the velocities in each task's observation.
_VELOCITIES = {
    "CartPole-v1": [1, 3],
    "MountainCar-v0": [1],
    "MountainCarContinuous-v0": [1],
    "Pendulum-v1": [2],
    "LunarLander-v3": [2, 3, 5],
    "LunarLanderContinuous-v3": [2, 3, 5],
}


class _HideVelocities(gym.ObservationWrapper[Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], positions: list[int]) -> None:
        super().__init__(env)
        self._positions = positions

    def observation(self, observation: np.ndarray) -> np.ndarray:
        shown = observation.copy()
        shown[self._positions] = 0
        return shown


def make(task: str, **kwargs: Any) -> gym.Env[Any, Any]:
    """Build a task whose velocities all read 0. Its time limit is registered below."""
    return _HideVelocities(gym.make(task, max_episode_steps=-1, **kwargs), _VELOCITIES[task])


for _task in _VELOCITIES:
    gym.register(
        _task.replace("-v", "NoVel-v"),
        f"{__name__}:make",
        max_episode_steps=gym.spec(_task).max_episode_steps,
        kwargs={"task": _task},
    )
