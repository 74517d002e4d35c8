"""One environment that can be watched, with no display."""

from typing import Any

import numpy as np

from rlx.config.environments import AtariConfig, EnvConfig
from rlx.envs.batch import Batch, Observation, Step, stack
from rlx.envs.factory import make_batch, make_env
from rlx.envs.gym_batch import GymBatch
from rlx.errors import InputError
from rlx.evaluation.gl import naming_gl_packages, prepare_headless_rendering


class Camera:
    def __init__(self, config: EnvConfig) -> None:
        self._batch: Batch
        self._twin: Batch | None = None
        self._screen: Any = None
        if isinstance(config, AtariConfig):
            from rlx.envs.atari import FRAMES_PER_SECOND, AtariBatch

            # ALE's vector environment cannot render, so a twin plays the same game in colour.
            self._batch = make_batch(config, 1)
            self._twin = AtariBatch(config, 1, 1, in_colour=True)
            rate = FRAMES_PER_SECOND
        else:
            prepare_headless_rendering()
            with naming_gl_packages():
                self._env = make_env(config, "rgb_array")
            self._batch = GymBatch([self._env], [])
            rate = self._env.metadata.get("render_fps") or 30
        self.steps_per_second = rate / config.frames_per_step

    def reset(self, seed: int) -> Observation:
        if self._twin:
            self._screen = self._twin.reset({0: seed})[0][-1]
        return stack([self._batch.reset({0: seed})[0]], self._batch.spaces()[0])

    def step(self, actions: np.ndarray) -> Step:
        if self._twin:
            step = self._twin.step(actions, {})
            self._screen = step.observations[0, -1]
        return self._batch.step(actions, {})

    def frame(self) -> np.ndarray:
        with naming_gl_packages():
            frame: Any = self._screen if self._twin else self._env.render()
        if np.ndim(frame) not in (2, 3):
            raise InputError("This environment's render() gives no picture. It needs rgb_array.")
        return np.asarray(frame)

    def close(self) -> None:
        self._batch.close()
        if self._twin:
            self._twin.close()
