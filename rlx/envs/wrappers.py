"""The Gymnasium wrappers that rlx adds itself."""

from typing import Any, SupportsFloat

import gymnasium as gym

StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


def layers(env: gym.Env[Any, Any]) -> list[Any]:
    """An environment's wrappers, outermost first, and then the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def with_step_limit(env: gym.Env[Any, Any], limit: int | None) -> gym.Env[Any, Any]:
    """Cut the environment's episodes after `limit` steps, if there is a limit."""
    return gym.wrappers.TimeLimit(env, limit) if limit else env


class ActionRepeat(gym.Wrapper[Any, Any, Any, Any]):
    """Takes each action several times, and adds up the rewards."""

    def __init__(self, env: gym.Env[Any, Any], times: int) -> None:
        super().__init__(env)
        self._times = times

    def step(self, action: Any) -> StepResult:
        total = 0.0
        for _ in range(self._times):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class RawScore(gym.Wrapper[Any, Any, Any, Any]):
    """Keeps the environment's own rewards, and notices its own resets.

    Lies beneath the user's wrappers, which may clip rewards or end episodes at a lost life.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._untaken = 0.0
        self._games = 0

    @staticmethod
    def inside(env: gym.Env[Any, Any]) -> "RawScore | None":
        """The RawScore among an environment's wrappers, if there is one."""
        return next((each for each in layers(env) if isinstance(each, RawScore)), None)

    def step(self, action: Any) -> StepResult:
        result = self.env.step(action)
        self._untaken += float(result[1])
        return result

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        self._games += 1
        return self.env.reset(**keywords)

    def take(self) -> float:
        """The reward since the last call."""
        reward, self._untaken = self._untaken, 0.0
        return reward

    def reset_outer(self, outer: gym.Env[Any, Any], seed: int | None) -> tuple[Any, bool]:
        """Reset the wrapped environment, and say whether that began a new game down here."""
        games = self._games
        observation, _ = outer.reset(seed=seed)
        return observation, self._games > games
