"""Recording a video of a policy at true speed."""

import collections
import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlx.algorithms.policy import Policy
from rlx.algorithms.rng import seeded_rng
from rlx.config.schema import TrainConfig
from rlx.envs.registry import make_renderer
from rlx.envs.seeds import evaluation_seed
from rlx.envs.vector.base import stack
from rlx.evaluation.scoring import evaluation_env
from rlx.evaluation.video.encoder import encode

# Browsers slow a faster GIF down, and MuJoCo renders slowly without a GPU.
_MOST_FRAMES_PER_SECOND = 50


@dataclass
class Recording:
    """The score and length of a recorded episode."""

    score: float = 0.0
    steps: int = 0
    seconds: float = 0.0


def record_episode(
    policy: Policy,
    config: TrainConfig,
    path: Path | None,
    *,
    seed: int,
    deterministic: bool,
    max_steps: float,
    on_step: Callable[[], None] = lambda: None,
    live: bool = False,
) -> Recording:
    """Play one episode, and write its video to `path`, or show it `live`, or both."""
    recording, first_seed = Recording(), evaluation_seed(seed, 0)
    with (
        seeded_rng(policy.model, first_seed),
        contextlib.closing(make_renderer(evaluation_env(config), first_seed)) as renderer,
    ):
        is_variant = bool(config.eval.kwargs)
        first = policy.begin(renderer, renderer.spaces(), {0: first_seed}, is_variant=is_variant)[0]
        observations, starts = stack([first], renderer.spaces()[0]), np.ones(1, dtype=bool)

        def take_step() -> bool:
            """Returns whether the video goes on."""
            nonlocal observations
            step = renderer.step(policy.act(renderer, observations, starts, deterministic), {})
            observations, starts[0] = step.observations, bool(step.ends)
            recording.score += float(step.scores[0])
            recording.steps += 1
            on_step()
            return recording.steps < max_steps and not any(end.game_over for end in step.ends)

        # Only a step shows how many frames the wrappers skip.
        opening, goes_on = renderer.frame().copy(), take_step()
        steps_per_second = renderer.steps_per_second()
        stride = math.ceil(steps_per_second / _MOST_FRAMES_PER_SECOND)

        def frames(goes_on: bool) -> Iterator[np.ndarray]:
            yield opening
            while goes_on:
                if recording.steps % stride == 0:
                    yield renderer.frame()
                goes_on = take_step()

        video, rate = frames(goes_on), steps_per_second / stride
        if live:
            from rlx.evaluation.video.window import shown

            video = shown(video, rate, config.env.name)
        if path:
            encode(video, rate, path)
        else:
            collections.deque(video, maxlen=0)
        recording.seconds = recording.steps / steps_per_second
    return recording
