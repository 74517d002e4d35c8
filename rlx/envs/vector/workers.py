"""Workers, which hold environments: in this process, or in one of their own."""

import contextlib
import re
import socket
import subprocess
from typing import Any, Protocol

from rlx.config.environments import EnvConfig
from rlx.envs.registry import make_vector_env
from rlx.envs.vector.base import VectorEnv
from rlx.envs.vector.channel import Channel
from rlx.errors import InputError, user_traceback
from rlx.system.children import START_SECONDS, describe_exit, end_group, start_module

# What environments print must not mix with results such as JSON.
_STANDARD_ERROR = 2
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class WorkerFailure(Exception):
    """A worker has died, hung or raised. The text completes the sentence "The worker ...".

    `trace` is the traceback of what it raised.
    """

    def __init__(self, text: str, trace: str = "") -> None:
        super().__init__(f"{text}:\n{trace}" if trace else text)
        self.text, self.trace = text, trace

    @property
    def place(self) -> list[str]:
        """Where it was raised, which stays the same when the values in its message do not."""
        return re.findall(r"(?m)^  File .*", self.trace)[-1:]


class Worker(Protocol):
    """The holder of some of a pool's environments.

    Requests are split from their answers so that workers run side by side.

    A new worker's first answer is its environments' spaces.
    """

    def request(self, method: str, *arguments: Any, **keywords: Any) -> None:
        """Ask for a method of the worker's VectorEnv to be called."""

    def answer(self) -> Any:
        """The result of the last request. Raises WorkerFailure if there is none."""

    def close(self, patience: float) -> None:
        """Close the environments, and end the worker after `patience` seconds."""


class InlineWorker:
    """A worker in this process, which does the work when it is asked for the answer."""

    def __init__(self, config: EnvConfig, count: int, threads: int, seed: int) -> None:
        self._recipe = config, count, threads, seed
        self._envs: VectorEnv | None = None
        self.request("spaces")

    def request(self, method: str, *arguments: Any, **keywords: Any) -> None:
        self._request = method, arguments, keywords

    def answer(self) -> Any:
        method, arguments, keywords = self._request
        try:
            self._envs = self._envs or make_vector_env(*self._recipe)
            return getattr(self._envs, method)(*arguments, **keywords)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            # Whoever makes a call may expect it to fail, as with a missing attribute.
            if method == "call":
                raise
            raise WorkerFailure("raised", user_traceback(error)) from None

    @property
    def envs(self) -> Any:
        """The environments themselves, which only this kind of worker can hand out."""
        return self._envs

    def close(self, patience: float) -> None:
        if self._envs is not None:
            with contextlib.suppress(Exception):
                self._envs.close()
            self._envs = None


class ProcessWorker:
    """A worker in a process of its own."""

    def __init__(self, config: EnvConfig, count: int, seed: int, timeout: float) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, the terminal's Ctrl-C does not reach it.
            self._process = start_module(
                "rlx.envs.vector.worker_process",
                [theirs.fileno()],
                _ONE_THREAD,
                stdout=_STANDARD_ERROR,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._channel = Channel(ours)
        self._timeout = timeout
        self._next_timeout = max(timeout, START_SECONDS)
        self._send((config, count, seed))

    def request(self, method: str, *arguments: Any, **keywords: Any) -> None:
        self._send((method, arguments, keywords))

    def answer(self) -> Any:
        timeout, self._next_timeout = self._next_timeout, self._timeout
        pid = f"(pid {self._process.pid})"
        try:
            outcome, value = self._channel.receive(timeout)
        except TimeoutError:
            if self._process.poll() is None:
                raise WorkerFailure(
                    f"{pid} was silent for {timeout:g} s (hardware.timeout)"
                ) from None
            outcome = "gone"
        except ConnectionError:
            outcome = "gone"
        if outcome == "gone":
            self.close(patience=2.0)
            raise WorkerFailure(f"{pid} {describe_exit(self._process.returncode)}")
        if outcome in ("call failed", "refused"):
            raise value
        if outcome == "raised":
            raise WorkerFailure(f"{pid} raised", value)
        return value

    def close(self, patience: float) -> None:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._channel.send(None, patience)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self._channel.close()
        end_group(self._process)

    def _send(self, message: Any) -> None:
        # Whatever keeps a message from going out also keeps its answer from coming back.
        with contextlib.suppress(TimeoutError, ConnectionError):
            self._channel.send(message, self._timeout)
