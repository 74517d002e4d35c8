"""Recording a video of a policy: directly for `rlx record`, or in the background in training."""

import collections
import itertools
import logging
import math
import queue
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from rlx.algorithms.policy import Policy
from rlx.algorithms.resources import use_threads
from rlx.algorithms.rng import seeded_rng
from rlx.algorithms.sb3.weights import copy_algorithm_state, copy_weights, save_policy
from rlx.config.schema import TrainConfig
from rlx.envs.families import make_renderer
from rlx.envs.seeding import evaluation_seed
from rlx.errors import RlxError
from rlx.evaluation.scoring import evaluation_env
from rlx.evaluation.video_output import encode, show_in_window
from rlx.policies.loading import SavedPolicy
from rlx.runs.folder import PolicyFolder, RunFolder
from rlx.runs.run import Run
from rlx.system.children import START_SECONDS, Channel, Child, ChildFailed, ChildTimedOut
from rlx.system.files import partial_path

# Browsers slow a faster GIF down, and MuJoCo renders slowly without a GPU.
_MAX_FRAMES_PER_SECOND = 50
_MAX_QUEUED_VIDEOS = 4
_PROGRESS_SECONDS = 0.1

log = logging.getLogger(__name__)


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
    """Play one episode at true speed. Write its video to `path`, show it `live`, or both."""
    recording, first_seed = Recording(), evaluation_seed(seed, 0)
    with (
        seeded_rng(policy.model, first_seed),
        make_renderer(evaluation_env(config), first_seed) as renderer,
    ):

        def play() -> Iterator[int]:
            """Play the episode. Before each step, yield the number of steps taken so far."""
            is_variant = bool(config.eval.kwargs)
            observations = policy.reset_envs(renderer, [first_seed], is_variant=is_variant)
            episode_starts, game_over = np.ones(1, dtype=bool), False
            while recording.steps < max_steps and not game_over:
                yield recording.steps
                actions = policy.act(renderer, observations, episode_starts, deterministic)
                step = renderer.step(actions)
                observations, episode_starts = step.observations, step.dones
                game_over = step.game_over[0]
                recording.score += float(step.scores[0])
                recording.steps += 1
                on_step()

        steps = play()
        next(steps)
        first_frame = renderer.frame().copy()
        # The frame rate is known only after a step, which shows how many frames wrappers skip.
        steps = itertools.chain(list(itertools.islice(steps, 1)), steps)
        steps_per_second = renderer.steps_per_second()
        stride = math.ceil(steps_per_second / _MAX_FRAMES_PER_SECOND)
        later_frames = (renderer.frame() for count in steps if count % stride == 0)
        frames: Iterator[np.ndarray] = itertools.chain([first_frame], later_frames)
        frames_per_second = steps_per_second / stride
        if live:
            frames = show_in_window(frames, frames_per_second, config.env.name)
        if path:
            encode(frames, frames_per_second, path)
        else:
            collections.deque(frames, maxlen=0)  # Consume the frames.
        recording.seconds = recording.steps / steps_per_second
    return recording


class VideoQueue:
    """Records videos during training, one at a time. Any failure costs only a warning.

    Each video is recorded by a child process, so a renderer that crashes or hangs cannot reach
    the trainer.
    """

    def __init__(self, run: RunFolder, config: TrainConfig) -> None:
        self._run, self._config = run, config
        self._queue: queue.Queue[tuple[PolicyFolder, Path] | None] = queue.Queue()
        self._child: Child | None = None
        self._is_cancelled = False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def add(self, model: BaseAlgorithm, env_state: bytes | None, step: int, *, final: bool) -> None:
        """Save the policy and queue a video of it. If the queue is full, only `final` is kept."""
        if self._queue.qsize() >= _MAX_QUEUED_VIDEOS and not final:
            log.warning("No video at step %s: recording is behind. Raise video.every.", step)
            return
        policy = PolicyFolder(partial_path(self._run.videos / "policy"))
        try:
            policy.path.mkdir(parents=True)
            save_policy(model, policy, copy_weights(model), copy_algorithm_state(model), env_state)
        except OSError as error:
            log.warning("No video at step %s: %s", step, error)
            shutil.rmtree(policy.path, ignore_errors=True)
        else:
            self._queue.put((policy, self._run.video(step, self._config.video.format)))

    def wait(self) -> None:
        """Wait for every queued video. No more can be added afterwards."""
        self._queue.put(None)
        self._thread.join()

    def cancel(self) -> None:
        """Stop the current recording, and drop the queued ones."""
        self._is_cancelled = True
        if child := self._child:
            child.kill()
        self.wait()

    def _work(self) -> None:
        for policy, video in iter(self._queue.get, None):
            try:
                failure = None if self._is_cancelled else self._record(policy, video)
            except OSError as error:
                failure = str(error)
            if failure and not self._is_cancelled:
                log.warning("No video %s; training is not affected. %s", video.name, failure)
            shutil.rmtree(policy.path, ignore_errors=True)

    def _record(self, policy: PolicyFolder, video: Path) -> str | None:
        """Have a child record `video`. Return None if it did, or else the reason why not."""
        draft, output = policy.path / video.name, policy.path / "output.txt"
        timeout, failure = self._config.hardware.timeout, None
        child = Child.start(_record_in_child, self._run.path, policy, draft, output=output)
        self._child = child
        try:
            message = None if self._is_cancelled else child.receive(max(timeout, START_SECONDS))
            while message is None and not self._is_cancelled:
                message = child.receive(timeout)
            if isinstance(message, Recording):
                child.stop(patience=timeout)  # A normal exit flushes the environment's own files.
            else:
                failure = message
        except ChildTimedOut:
            failure = "Its renderer or encoder was silent for longer than hardware.timeout."
        except ChildFailed as error:
            printed = output.read_text(errors="replace").strip()[-2000:]
            failure = f"The recording process {error}.\n{printed}".strip()
        finally:
            self._child = None
            child.stop()
        if not draft.exists():
            return failure
        draft.replace(video)
        log.info("Recorded %s", video)
        return None


def _record_in_child(parent: Channel, run_path: Path, folder: PolicyFolder, video: Path) -> None:
    """Record the policy in `folder` under the run's settings.

    The parent is sent None as a sign of progress, and at last the Recording or an error message.
    """
    last_report = -math.inf

    def report_progress() -> None:
        nonlocal last_report
        if time.monotonic() - last_report > _PROGRESS_SECONDS:
            last_report = time.monotonic()
            parent.send(None)

    try:
        with use_threads(1):
            run = Run.open(run_path)
            policy = SavedPolicy.in_folder(run, folder).load()
            report_progress()
            recording = record_episode(
                policy,
                run.config,
                video,
                seed=run.config.seed,
                deterministic=run.config.eval.deterministic,
                max_steps=run.config.video.max_steps,
                on_step=report_progress,
            )
        parent.send(recording)
    except RlxError as error:
        parent.send(str(error))
