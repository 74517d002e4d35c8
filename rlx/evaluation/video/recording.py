"""Recording a video of a policy at true speed."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rlx.algorithms.policy import Policy
from rlx.algorithms.rng import seeded_rng
from rlx.config.environments import EnvConfig
from rlx.envs.registry import make_renderer
from rlx.envs.seeds import evaluation_seed
from rlx.envs.vector.base import stack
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
    env: EnvConfig,
    path: Path,
    *,
    seed: int,
    deterministic: bool,
    max_steps: int,
    on_step: Callable[[], None] = lambda: None,
) -> Recording:
    """Play one episode, and write its video to `path`."""
    recording = Recording()
    with (
        seeded_rng(policy.model, evaluation_seed(seed, 0)),
        contextlib.closing(make_renderer(env)) as renderer,
    ):
        steps_per_second = renderer.frames_per_second / env.frames_per_step
        stride = math.ceil(steps_per_second / _MOST_FRAMES_PER_SECOND)

        def frames() -> Iterator[np.ndarray]:
            first = renderer.reset({0: evaluation_seed(seed, 0)})[0]
            observations = stack([first], renderer.spaces()[0])
            starts = np.ones(1, dtype=bool)
            policy.begin(1)
            while recording.steps < max_steps:
                if recording.steps % stride == 0:
                    yield renderer.frame()
                step = renderer.step(policy.act(renderer, observations, starts, deterministic), {})
                observations, starts[0] = step.observations, bool(step.ends)
                recording.score += float(step.scores[0])
                recording.steps += 1
                on_step()
                if any(end.game_over for end in step.ends):
                    return

        encode(frames(), steps_per_second / stride, path)
        recording.seconds = recording.steps / steps_per_second
    return recording
