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
        self.steps_taken = 0  # how many of its steps went into the last `take`
        self._untaken, self._steps = 0.0, 0
        self._is_resetting = False
        self._of_last_game: float | None = None

    @staticmethod
    def inside(env: gym.Env[Any, Any]) -> "RawScore | None":
        """The RawScore among an environment's wrappers, if there is one."""
        return next((each for each in layers(env) if isinstance(each, RawScore)), None)

    def step(self, action: Any) -> StepResult:
        result = self.env.step(action)
        self._untaken += float(result[1])
        self._steps += not self._is_resetting
        return result

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        if self._is_resetting:
            if self._of_last_game is None:
                self._of_last_game = self._untaken
            self._untaken = 0.0
        return self.env.reset(**keywords)

    def take(self) -> float:
        """The reward since the last call, up to the end of a game if one has ended."""
        self.steps_taken, self._steps = self._steps, 0
        reward, self._of_last_game = self._of_last_game, None
        if reward is None:
            reward, self._untaken = self._untaken, 0.0
        return reward

    def reset_outer(
        self, outer: gym.Env[Any, Any], seed: int | None, after_end: bool
    ) -> tuple[Any, bool]:
        """Reset the wrapped environment, and say whether that began a new game down here.

        A wrapper may step inside its reset. What it earns belongs to the game that it steps.
        """
        self._is_resetting, self._of_last_game = True, None
        try:
            observation, _ = outer.reset(seed=seed)
        finally:
            self._is_resetting = False
        is_new_game = self._of_last_game is not None
        if not after_end:
            self._of_last_game = None
        return observation, is_new_game
