"""The Gymnasium wrappers that rlx adds itself."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from rlx.errors import InputError

StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


def layers(env: gym.Env[Any, Any]) -> list[Any]:
    """An environment's wrappers, outermost first, and then the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def with_step_limit(env: gym.Env[Any, Any], limit: int | None) -> gym.Env[Any, Any]:
    """Cut the environment's episodes after `limit` steps, if there is a limit."""
    return gym.wrappers.TimeLimit(env, limit) if limit else env


def is_number(value: Any) -> bool:
    """Whether a reward is one number, and not a vector or a dict of them."""
    if isinstance(value, int | float | np.generic):
        return True
    return not isinstance(value, Mapping) and math.prod(np.shape(value)) == 1


def as_number(value: Any) -> float:
    """A reward as a float, even if it came as an array of one."""
    return float(value if isinstance(value, int | float | np.generic) else np.asarray(value).item())


def info_term(info: Mapping[str, Any], key: str) -> float:
    """A number in `info`, or in a dict there under `outer.inner`. It is 0 where it is absent."""
    outer, _, inner = key.partition(".")
    try:
        value = info[key] if key in info or not inner else info[outer][inner]
        return 0.0 if value is None else as_number(value)
    except KeyError:
        return 0.0
    except (TypeError, ValueError, IndexError):
        raise InputError(
            f"env.info_sums: {key} is no number in {info!r:.200}. Name one, as outer.inner if it "
            "lies in a dict, or log it with env.info_keys."
        ) from None


class ActionRepeat(gym.Wrapper[Any, Any, Any, Any]):
    """Takes each action several times, and adds up the rewards and the `summed` keys of `info`."""

    def __init__(self, env: gym.Env[Any, Any], times: int, summed: Sequence[str] = ()) -> None:
        super().__init__(env)
        self._times, self._summed = times, summed

    def step(self, action: Any) -> StepResult:
        total: Any = 0.0
        sums = dict[str, float]()
        for _ in range(self._times):
            observation, reward, terminated, truncated, info = self.env.step(action)
            # A wrapper above may make one number of several.
            total += as_number(reward) if is_number(reward) else np.asarray(reward, float)
            for key in self._summed:
                if term := info_term(info, key):
                    sums[key] = sums.get(key, 0.0) + term
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info | sums if sums else info


class FrameStack(gym.Wrapper[Any, Any, Any, Any]):
    """Joins the latest observations as SB3's VecFrameStack does, with zeros before the first."""

    def __init__(self, env: gym.Env[Any, Any], size: int) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        is_dict = isinstance(space, gym.spaces.Dict)
        self._parts: dict[Any, Any] = dict(space) if is_dict else {None: space}
        if not all(isinstance(each, gym.spaces.Box) for each in self._parts.values()):
            raise InputError(
                f"env.frame_stack needs a Box or a Dict of them, and got {space}. "
                "Add env.wrappers=[FlattenObservation]."
            )
        self._frames = {key: deque[np.ndarray](maxlen=size) for key in self._parts}
        self._axes = {key: _channel_axis(part) for key, part in self._parts.items()}
        stacked = {
            key: gym.spaces.Box(
                np.concatenate([np.minimum(part.low, 0)] * size, self._axes[key]),
                np.concatenate([np.maximum(part.high, 0)] * size, self._axes[key]),
                dtype=part.dtype,
            )
            for key, part in self._parts.items()
        }
        self.observation_space = (
            stacked[None] if None in stacked else gym.spaces.Dict(list(stacked.items()))
        )

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**keywords)
        for key, frames in self._frames.items():
            frames.extend([np.zeros_like(self._parts[key].low)] * (frames.maxlen or 0))
        return self._stacked(observation), info

    def step(self, action: Any) -> Any:
        observation, *outcome = self.env.step(action)
        return self._stacked(observation), *outcome

    def _stacked(self, observation: Any) -> Any:
        joined = {}
        for key, frames in self._frames.items():
            frames.append(np.array(observation if key is None else observation[key]))
            joined[key] = np.concatenate(frames, self._axes[key])
        return joined.get(None, joined)


def _channel_axis(space: gym.spaces.Box) -> int:
    is_image = len(space.shape) == 3 and space.dtype == np.uint8
    return 0 if is_image and space.shape[0] == min(space.shape) else -1


class RawScore(gym.Wrapper[Any, Any, Any, Any]):
    """Keeps the environment's own rewards, and notices its own resets.

    Lies beneath the user's wrappers, which may clip rewards or end episodes at a lost life. Where
    the environment pays a vector, the score is that of the first wrapper to make a number of it.
    """

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self.steps_taken = 0  # how many of its steps went into the last `take`
        self._untaken, self._steps = 0.0, 0
        self._is_resetting = False
        self._of_last_game: float | None = None
        self._watched: list[gym.Env[Any, Any]] = []
        self._is_scored = True

    @staticmethod
    def inside(env: gym.Env[Any, Any]) -> "RawScore | None":
        """The RawScore among an environment's wrappers, if there is one."""
        return next((each for each in layers(env) if isinstance(each, RawScore)), None)

    def step(self, action: Any) -> StepResult:
        result = self.env.step(action)
        self._steps += not self._is_resetting
        self._is_scored = is_number(result[1])
        if self._is_scored:
            self._untaken += as_number(result[1])
            while self._watched:
                del self._watched.pop().step
        return result

    def watch(self, wrapper: gym.Env[Any, Any]) -> None:
        """See a wrapper's rewards, until the environment's own turn out to be numbers."""
        if "step" in vars(wrapper) or not isinstance(wrapper, gym.Wrapper):
            return
        step = wrapper.step

        def scoring_step(action: Any) -> StepResult:
            result = step(action)
            if not self._is_scored and is_number(result[1]):
                self._untaken += as_number(result[1])
                self._is_scored = True
            return result

        vars(wrapper)["step"] = scoring_step
        self._watched.append(wrapper)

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
            first = outer.reset(seed=seed)
        finally:
            self._is_resetting = False
        is_new_game = self._of_last_game is not None
        if not after_end:
            self._of_last_game = None
        return first, is_new_game
