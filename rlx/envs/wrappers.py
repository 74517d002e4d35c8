"""The Gymnasium wrappers that rlx adds itself."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from rlx.errors import InputError

GymEnv = gym.Env[Any, Any]
GymWrapper = gym.Wrapper[Any, Any, Any, Any]
ResetResult = tuple[Any, dict[str, Any]]
StepResult = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


def layers(env: Any) -> list[Any]:
    """Return an environment's wrappers, outermost first, followed by the environment itself."""
    if isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return [env, *layers(env.env)]
    # SB3's wrappers are known by their attribute, since importing them would load torch.
    is_vec_wrapper = not isinstance(env, gym.Env) and "venv" in getattr(env, "__dict__", ())
    return [env, *layers(env.venv)] if is_vec_wrapper else [env]


def with_step_limit(env: GymEnv, limit: int | None) -> GymEnv:
    """Truncate the environment's episodes after `limit` steps, if there is a limit."""
    return gym.wrappers.TimeLimit(env, limit) if limit else env


def is_number(reward: Any) -> bool:
    """Return whether a reward is one number, and not a vector or a dict of them."""
    if isinstance(reward, int | float | np.generic):
        return True
    return not isinstance(reward, Mapping) and math.prod(np.shape(reward)) == 1


def as_number(value: Any) -> float:
    """Return a value as a float, even if it is an array with one element."""
    return float(value if isinstance(value, int | float | np.generic) else np.asarray(value).item())


def info_term(info: Mapping[str, Any], key: str) -> float:
    """Return the number under a key of `info`, or 0 if absent. `outer.inner` looks into a dict."""
    outer, _, inner = key.partition(".")
    try:
        value = info[key] if key in info or not inner else info[outer][inner]
        return 0.0 if value is None else as_number(value)
    except KeyError:
        return 0.0
    except (TypeError, ValueError, IndexError):
        raise InputError(
            f"env.info_sums: {key} is not a number in {info!r:.200}. Name a number (as "
            "outer.inner if it is inside a dict), or log this key with env.info_keys."
        ) from None


class ActionRepeat(GymWrapper):
    """Takes each action several times, and adds up the rewards and the `sum_keys` of `info`."""

    def __init__(self, env: GymEnv, times: int, sum_keys: Sequence[str] = ()) -> None:
        super().__init__(env)
        self._times, self._sum_keys = times, sum_keys

    def step(self, action: Any) -> StepResult:
        total: Any = 0.0
        sums: dict[str, float] = {}
        for _ in range(self._times):
            observation, reward, terminated, truncated, info = self.env.step(action)
            # A vector of rewards stays one, since a wrapper above may turn it into a number.
            total += as_number(reward) if is_number(reward) else np.asarray(reward, float)
            for key in self._sum_keys:
                if term := info_term(info, key):
                    sums[key] = sums.get(key, 0.0) + term
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, (info | sums) if sums else info


class FrameStack(GymWrapper):
    """Joins the latest observations as SB3's VecFrameStack does, with zeros before the first."""

    def __init__(self, env: GymEnv, size: int) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        # The boxes by key. A space that is not a Dict has the one key None.
        is_dict = isinstance(space, gym.spaces.Dict)
        self._boxes: dict[Any, Any] = dict(space) if is_dict else {None: space}
        if not all(isinstance(box, gym.spaces.Box) for box in self._boxes.values()):
            raise InputError(
                f"env.frame_stack needs a Box or a Dict of them, and got {space}. "
                "Add env.wrappers=[FlattenObservation]."
            )
        self._size = size
        self._frames = {key: deque[np.ndarray](maxlen=size) for key in self._boxes}
        self._axes = {key: _channel_axis(box) for key, box in self._boxes.items()}
        stacked = {
            key: gym.spaces.Box(
                np.concatenate([np.minimum(box.low, 0)] * size, self._axes[key]),
                np.concatenate([np.maximum(box.high, 0)] * size, self._axes[key]),
                dtype=box.dtype,
            )
            for key, box in self._boxes.items()
        }
        self.observation_space = gym.spaces.Dict([*stacked.items()]) if is_dict else stacked[None]

    def reset(self, **kwargs: Any) -> ResetResult:
        observation, info = self.env.reset(**kwargs)
        for key, frames in self._frames.items():
            frames.extend([np.zeros_like(self._boxes[key].low)] * self._size)
        return self._push(observation), info

    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._push(observation), reward, terminated, truncated, info

    def _push(self, observation: Any) -> Any:
        joined = {}
        for key, frames in self._frames.items():
            frames.append(np.array(observation if key is None else observation[key]))
            joined[key] = np.concatenate(frames, self._axes[key])
        return joined.get(None, joined)


def _channel_axis(space: gym.spaces.Box) -> int:
    is_image = len(space.shape) == 3 and space.dtype == np.uint8
    return 0 if is_image and space.shape[0] == min(space.shape) else -1


class RawScore(GymWrapper):
    """Records the environment's own rewards and resets, beneath the user's wrappers.

    Those wrappers may clip rewards, or end an episode at a lost life. If the environment's reward
    is a vector, the score comes from the first wrapper that turns it into a number.
    """

    def __init__(self, env: GymEnv) -> None:
        super().__init__(env)
        self.steps_taken = 0  # the environment's steps that went into the last `take`
        self._pending_reward, self._pending_steps = 0.0, 0
        self._is_resetting = False
        self._ended_game_reward: float | None = None  # what was pending when a game ended
        self._watched: list[GymEnv] = []
        self._is_step_scored = True

    @staticmethod
    def find(env: GymEnv) -> "RawScore | None":
        """Return the RawScore among an environment's wrappers, if there is one."""
        return next((layer for layer in layers(env) if isinstance(layer, RawScore)), None)

    def step(self, action: Any) -> StepResult:
        result = self.env.step(action)
        if not self._is_resetting:
            self._pending_steps += 1
        self._is_step_scored = is_number(result[1])
        if self._is_step_scored:
            self._pending_reward += as_number(result[1])
            while self._watched:
                del self._watched.pop().step
        return result

    def reset(self, **kwargs: Any) -> ResetResult:
        if self._is_resetting:
            if self._ended_game_reward is None:
                self._ended_game_reward = self._pending_reward
            self._pending_reward = 0.0
        return self.env.reset(**kwargs)

    def watch(self, wrapper: GymEnv) -> None:
        """Patch a wrapper's `step` to see its rewards, until the raw ones prove to be numbers."""
        if "step" in vars(wrapper) or not isinstance(wrapper, gym.Wrapper):
            return
        step = wrapper.step

        def scoring_step(action: Any) -> StepResult:
            result = step(action)
            if not self._is_step_scored and is_number(result[1]):
                self._pending_reward += as_number(result[1])
                self._is_step_scored = True
            return result

        vars(wrapper)["step"] = scoring_step
        self._watched.append(wrapper)

    def take(self) -> float:
        """Return the raw reward since the last call, up to the end of a game if one has ended."""
        self.steps_taken, self._pending_steps = self._pending_steps, 0
        reward, self._ended_game_reward = self._ended_game_reward, None
        if reward is None:
            reward, self._pending_reward = self._pending_reward, 0.0
        return reward

    def reset_from_outside(
        self, outermost: GymEnv, seed: int | None, after_end: bool
    ) -> tuple[ResetResult, bool]:
        """Reset the outermost wrapper. Return its result, and whether the reset reached this layer.

        A wrapper may take steps inside its reset. Their rewards count for the game they are in.
        """
        self._is_resetting, self._ended_game_reward = True, None
        try:
            result = outermost.reset(seed=seed)
        finally:
            self._is_resetting = False
        was_reset = self._ended_game_reward is not None
        if not after_end:
            self._ended_game_reward = None
        return result, was_reset
