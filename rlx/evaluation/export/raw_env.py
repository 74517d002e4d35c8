"""One environment as the user of an exported policy has it: without what the file does itself."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from rlx.config.environments import EnvConfig, GymConfig
from rlx.envs.checks.quick import trial_backend
from rlx.envs.registry import family_module
from rlx.envs.state import load_state
from rlx.envs.vector.pool import EnvPool
from rlx.envs.wrappers import layers
from rlx.evaluation.saved_policy import SavedPolicy


@contextlib.contextmanager
def raw_env(saved: SavedPolicy, *, normalizes: bool) -> Iterator[gym.Env[Any, Any]]:
    """With `normalizes`, NormalizeObservation is in the file, and does nothing here."""
    config = saved.config.env
    if not isinstance(config, GymConfig):
        backend = trial_backend(config, saved.config.hardware)
        with contextlib.closing(EnvPool(config, 1, backend)) as pool:
            yield _Single(pool)
        return
    with family_module(config).make_env(dataclasses.replace(config, adapt=False)) as env:
        env.reset(seed=0)  # load_state_dict may need what a reset sets up
        load_state(env, saved.files.read_env_state(), frozen=True)
        for layer in layers(env) if normalizes else []:
            if isinstance(layer, gym.wrappers.NormalizeObservation):
                layer.observation = lambda observation: np.asarray(observation, np.float32)  # type: ignore[method-assign]
                break
        yield env


def stays_outside(config: EnvConfig, *, normalizes: bool) -> list[str]:
    """What has to be done to the simulator before the file fits it."""
    if not isinstance(config, GymConfig):
        stack = getattr(config, "frame_stack", None)
        return [
            f"each action repeated for {config.frames_per_step} frames",
            "frames made grey and resized to 84x84"
            + (f", the last {stack} stacked" if stack else ""),
        ]
    wrappers = [_as_call(*each) for each in config.wrapper_calls]
    return [
        *[f"each action repeated {config.action_repeat} times"] * (config.action_repeat > 1),
        *(each for each in wrappers if not (normalizes and "NormalizeObservation" in each)),
        *[f"the last {config.frame_stack} observations joined"] * (config.frame_stack > 1),
    ]


def _as_call(name: str, keywords: dict[str, Any]) -> str:
    arguments = ", ".join(f"{key}={value!r}" for key, value in keywords.items())
    return f"{name}({arguments})" if keywords else name


class _Single(gym.Env[Any, Any]):
    """A simulator that rlx has only as a vector of environments."""

    def __init__(self, pool: EnvPool) -> None:
        self._pool = pool
        self.observation_space, self.action_space = pool.observation_space, pool.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return self._pool.reset({0: seed or 0})[0], {}

    def step(self, action: Any) -> Any:
        step = self._pool.step(np.array([action]), {})
        is_over = any(end.game_over for end in step.ends)
        return np.array(step.observations)[0], float(step.scores[0]), is_over, False, {}
