"""A locked Monitor wrapper for users' own SB3 scripts."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from rlx.monitor.writer import MonitorWriter
from rlx.runs.folder import MONITOR_SUFFIX


class Monitor(gym.Wrapper):
    """Logs each episode's return, length and time, and puts them in `info["episode"]`.

    Unlike SB3's Monitor it refuses a file that another writer holds, and appends to one that
    exists. `filename` is a folder, a prefix or a whole name ending in monitor.csv, as in SB3.
    `info_keywords` name entries of an episode's last `info` to log as further columns.
    """

    def __init__(
        self,
        env: gym.Env,
        filename: str | os.PathLike[str],
        *,
        info_keywords: Sequence[str] = (),
    ) -> None:
        super().__init__(env)
        self._keywords = [info_keywords] if isinstance(info_keywords, str) else list(info_keywords)
        header = {"t_start": time.time(), "env_id": env.spec.id if env.spec else None, "rlx": 1}
        if frame_skip := _frame_skip(env):
            header["frame_skip"] = frame_skip
        path = _log_path(Path(filename))
        path.parent.mkdir(parents=True, exist_ok=True)
        self._writer = MonitorWriter(path, header, self._keywords)
        self._return = 0.0
        self._length = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        self._return, self._length = 0.0, 0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._return += float(reward.item() if isinstance(reward, np.ndarray) else reward)
        self._length += 1
        if terminated or truncated:
            # An appended file keeps its first header, so its clock runs on.
            seconds = time.time() - self._writer.header["t_start"]
            extras = {key: info.get(key) for key in self._keywords}
            self._writer.write(self._return, self._length, seconds, extras.values())
            episode = {"r": round(self._return, 6), "l": self._length, "t": round(seconds, 6)}
            info = {**info, "episode": episode | extras}
            self._return, self._length = 0.0, 0
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._writer.close()


def _log_path(name: Path) -> Path:
    """Return the log's path, given that path, its prefix or its folder."""
    default_name = MONITOR_SUFFIX.lstrip(".")
    if name.name.endswith(default_name):
        return name
    return name / default_name if name.is_dir() else name.with_name(name.name + MONITOR_SUFFIX)


def _frame_skip(env: gym.Env) -> int | None:
    """Return the frames in a step if an inner wrapper skips frames, so lengths count steps."""
    while isinstance(env, gym.Wrapper):
        # Gymnasium's AtariPreprocessing, and SB3's MaxAndSkipEnv.
        skip = vars(env).get("frame_skip", vars(env).get("_skip"))
        if isinstance(skip, int):
            return skip
        env = env.env
    return None
