"""Filming a policy at true speed."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlx.agents.generators import own_generators
from rlx.agents.player import Player
from rlx.config.environments import EnvConfig
from rlx.envs.seeds import evaluation_seed
from rlx.evaluation.camera import Camera
from rlx.evaluation.encoder import encode

# Browsers slow a faster GIF down, and MuJoCo renders slowly without a GPU.
_MOST_FRAMES_PER_SECOND = 50


@dataclass
class Film:
    score: float = 0.0
    steps: int = 0
    seconds: float = 0.0


def film_episode(
    player: Player,
    env: EnvConfig,
    path: Path,
    *,
    seed: int,
    deterministic: bool,
    max_steps: int,
    on_step: Callable[[], None] = lambda: None,
) -> Film:
    film = Film()
    with (
        own_generators(player.model, evaluation_seed(seed, 0)),
        contextlib.closing(Camera(env)) as camera,
    ):
        stride = math.ceil(camera.steps_per_second / _MOST_FRAMES_PER_SECOND)

        def frames() -> Iterator[np.ndarray]:
            observations = camera.reset(evaluation_seed(seed, 0))
            starts = np.ones(1, dtype=bool)
            player.begin(1)
            while film.steps < max_steps:
                if film.steps % stride == 0:
                    yield camera.frame()
                step = camera.step(player.act(observations, starts, deterministic))
                observations, starts[0] = step.observations, bool(step.ends)
                film.score += float(step.scores[0])
                film.steps += 1
                on_step()
                if any(end.game_over for end in step.ends):
                    return

        encode(frames(), camera.steps_per_second / stride, path)
        film.seconds = film.steps / camera.steps_per_second
    return film
