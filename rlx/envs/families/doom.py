"""ViZDoom's scenarios, with 84x84 grey observations and one button pressed in each step."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from rlx.config.environments import DoomConfig
from rlx.envs.vector.base import Renderer, VectorEnv
from rlx.envs.vector.gym import GymRenderer, GymVectorEnv
from rlx.envs.wrappers import GymEnv, with_step_limit
from rlx.errors import InputError, suggest

_SIDE = 84


def make_vector_env(config: DoomConfig, seeds: Sequence[int], threads: int) -> VectorEnv:
    """Start an engine for each seed."""
    return GymVectorEnv(lambda: _make_env(config, None), seeds, config.info_keys)


def make_renderer(config: DoomConfig, seed: int) -> Renderer:
    """Build one game that draws frames."""
    return GymRenderer(lambda mode: _make_env(config, mode), seed, config.frames_per_step)


def describe_preprocessing(config: DoomConfig) -> list[str]:
    """Return what a user of the policy must do to the engine's frames and actions."""
    return [
        f"each action repeated for {config.frame_skip} frames",
        f"frames made grey and resized to {_SIDE}x{_SIDE}",
    ]


def _make_env(config: DoomConfig, render_mode: str | None) -> GymEnv:
    try:
        import vizdoom
    except ImportError:
        raise InputError(
            'env=doom needs ViZDoom. In the rlx folder: pip install ".[doom]"'
        ) from None
    scenarios = {path.stem: path for path in Path(vizdoom.scenarios_path).glob("*.cfg")}
    if config.scenario not in scenarios:
        hint = suggest(config.scenario, scenarios) or f" It has {', '.join(sorted(scenarios))}."
        raise InputError(f"env.scenario={config.scenario} is not one of ViZDoom's.{hint}")
    game = vizdoom.DoomGame()
    game.load_config(str(scenarios[config.scenario]))
    game.set_window_visible(False)
    game.set_doom_config_path(os.devnull)
    game.set_screen_format(vizdoom.ScreenFormat.RGB24)
    game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
    if config.max_episode_steps:
        game.set_episode_timeout(0)
    return with_step_limit(Doom(game, config.frame_skip, render_mode), config.max_episode_steps)


class Doom(gym.Env[np.ndarray, np.int64]):
    """A ViZDoom scenario as a Gymnasium environment.

    ViZDoom's own Gymnasium class ends with a black observation, which is useless to bootstrap from.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 35}  # noqa: RUF012

    def __init__(self, game: Any, frame_skip: int, render_mode: str | None) -> None:
        self._game, self._frame_skip, self.render_mode = game, frame_skip, render_mode
        self._buttons = np.eye(game.get_available_buttons_size()).tolist()
        self._screen = np.zeros((120, 160, 3), dtype=np.uint8)
        self.observation_space = gym.spaces.Box(0, 255, (1, _SIDE, _SIDE), np.uint8)
        self.action_space = gym.spaces.Discrete(len(self._buttons))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if not self._game.is_running():
            self._start_engine()
        self._game.set_seed(int(self.np_random.integers(2**31)))
        self._game.new_episode()
        return self._observe(), {}

    def step(self, action: np.int64) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward = self._game.make_action(self._buttons[action], self._frame_skip)
        truncated = self._game.is_episode_timeout_reached()
        terminated = self._game.is_episode_finished() and not truncated
        return self._observe(), reward, terminated, truncated, {}

    def render(self) -> Any:
        return self._screen

    def close(self) -> None:
        self._game.close()

    def _observe(self) -> np.ndarray:
        if (state := self._game.get_state()) is not None:
            self._screen = state.screen_buffer
        grey = (
            Image.fromarray(self._screen).convert("L").resize((_SIDE, _SIDE), Image.Resampling.BOX)
        )
        return np.asarray(grey)[None]

    def _start_engine(self) -> None:
        # The engine creates files in its working folder and in shared memory, and needs their names
        # only to start. Deleting them at once means that even kill -9 leaves none behind.
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            self._game.init()
        for leftover in Path("/dev/shm").glob(f"ViZDoom*{self._game.get_instance_id()}"):
            leftover.unlink(missing_ok=True)
