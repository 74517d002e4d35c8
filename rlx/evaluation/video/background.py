"""Recording videos beside training. Whatever goes wrong here costs a warning and nothing else."""

import logging
import queue
import shutil
import subprocess
import threading
from pathlib import Path

from stable_baselines3.common.base_class import BaseAlgorithm

from rlx.algorithms.sb3.weights import copy_algorithm_state, copy_weights, save_policy
from rlx.config.schema import TrainConfig
from rlx.runs.folder import PolicyFolder, RunFolder
from rlx.system.children import START_SECONDS, describe_exit, end_group, start_module
from rlx.system.clock import AwakeClock, ChangeTimer
from rlx.system.files import partial_path

_MOST_WAITING = 4

log = logging.getLogger(__name__)


class VideoQueue:
    """Records one policy at a time, each in a process of its own."""

    def __init__(self, run: RunFolder, config: TrainConfig) -> None:
        self._run, self._config = run, config
        self._waiting: queue.Queue[tuple[PolicyFolder, Path] | None] = queue.Queue()
        self._cancelled = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def add(self, model: BaseAlgorithm, env_state: bytes | None, step: int, *, final: bool) -> None:
        """Save the policy, and queue a video of it. Only a `final` one is never dropped."""
        video = self._run.video(step, self._config.video.format)
        if self._waiting.qsize() >= _MOST_WAITING and not final:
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
            self._waiting.put((policy, video))

    def wait(self) -> None:
        """Wait for every video in the queue."""
        self._waiting.put(None)
        self._thread.join()

    def cancel(self) -> None:
        """Stop the video under way, and drop the rest."""
        self._cancelled.set()
        self.wait()

    def _work(self) -> None:
        while (request := self._waiting.get()) is not None:
            policy, video = request
            try:
                if not self._cancelled.is_set() and (fault := self._record(policy, video)):
                    log.warning("No video %s; training is not affected. %s", video.name, fault)
            except OSError as error:
                log.warning("No video %s; training is not affected. %s", video.name, error)
            shutil.rmtree(policy.path, ignore_errors=True)

    def _record(self, policy: PolicyFolder, video: Path) -> str | None:
        draft, output = policy.path / video.name, policy.path / "output.txt"
        with open(output, "wb") as file:
            process = start_module(
                "rlx.evaluation.video.process",
                [self._run.path, policy.path, draft],
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        try:
            hung = self._watch(process, policy.path)
        finally:
            end_group(process)
        if draft.exists():
            draft.replace(video)
            log.info("Recorded %s", video)
            return None
        if hung:
            return "Its renderer or encoder was silent for longer than hardware.timeout."
        said = output.read_text(errors="replace").strip()[-2000:]
        fault = f"The process that records {describe_exit(process.returncode)}.\n{said}".strip()
        return None if self._cancelled.is_set() else fault

    def _watch(self, process: subprocess.Popen[bytes], touched: Path) -> bool:
        """Wait for the process, and say whether it hung."""
        timeout = self._config.hardware.timeout
        silence, at_start = ChangeTimer(AwakeClock()), touched.stat().st_mtime_ns
        while process.poll() is None and not self._cancelled.wait(0.1):
            stamp = touched.stat().st_mtime_ns
            if silence.seconds(stamp) > (
                max(timeout, START_SECONDS) if stamp == at_start else timeout
            ):
                return True
        return False
