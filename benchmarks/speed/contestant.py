"""A training process that runs only while it is its turn."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from speed.stopwatch import MARK


class Contestant:
    def __init__(self, label: str, python: str, module: str, *arguments: str) -> None:
        """Start it and warm it up for one window, which also covers any compilation."""
        self.label = label
        self.seconds: list[float] = []
        self._folder = tempfile.TemporaryDirectory(prefix="rlx-benchmark-")
        self._log = Path(self._folder.name, "stderr")
        start = time.perf_counter()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [python, "-m", f"speed.{module}", *arguments],
                cwd=self._folder.name,
                env=os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parents[1])},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self._await_pause()
        self.first_step_seconds = time.perf_counter() - start
        Contestant.run_window(self)

    def run_window(self) -> float:
        """Let it run for one window, and return the seconds that took."""
        print(file=self._process.stdin, flush=True)
        return self._await_pause()

    def peak_megabytes(self) -> float:
        """The trainer's peak resident memory, plus what its workers hold for themselves."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        peak = int(status.split("VmHWM:")[1].split()[0]) * 1024
        return (peak + sum(child.memory_full_info().uss for child in self._children())) / 1e6

    def close(self) -> None:
        if self._process.poll() is None:
            for process in [psutil.Process(self._process.pid), *self._children()]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.communicate()
        self._folder.cleanup()

    def _children(self) -> list[psutil.Process]:
        return psutil.Process(self._process.pid).children(recursive=True)

    def _await_pause(self) -> float:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            if line.startswith(MARK):
                return float(line.removeprefix(MARK))
        raise SystemExit(f"{self.label} failed:\n{self._log.read_text()[-3000:]}")


class Crowded(Contestant):
    """A contestant that starts on free cores, and runs each later window beside a busy program."""

    def run_window(self) -> float:
        spinning = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
        with subprocess.Popen(spinning, stdout=subprocess.PIPE) as busy:
            try:
                busy.stdout.readline()
                return super().run_window()
            finally:
                busy.kill()
