"""The workers of an `EnvPool`. Each holds a `VectorEnv`, in this process or in a child process.

A request is separate from its result, so that several workers can step at the same time. A child
process runs this module, which therefore must not import torch.
"""

import contextlib
import pickle
import re
import traceback
from typing import Any, NamedTuple, Self

from gymnasium import Space

from rlx.config.environments import EnvConfig
from rlx.envs.families import make_vector_env
from rlx.envs.vector.base import VectorEnv
from rlx.errors import InputError, user_traceback
from rlx.system.children import (
    START_SECONDS,
    Channel,
    Child,
    ChildFailed,
    ChildRaised,
    ChildTimedOut,
)

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


class Built(NamedTuple):
    """The attributes of a worker's VectorEnv."""

    num_envs: int
    observation_space: Space[Any]
    action_space: Space[Any]
    adaptation_recipe: dict[str, Any] | None


class WorkerFailure(Exception):
    """A worker died, hung or raised. `summary` completes the sentence "The worker ..."."""

    def __init__(self, summary: str, traceback: str = "", *, is_hang: bool = False) -> None:
        super().__init__(f"{summary}:\n{traceback}" if traceback else summary)
        self.summary, self.traceback, self.is_hang = summary, traceback, is_hang

    @classmethod
    def raised(cls, error: BaseException) -> Self:
        """Return the failure for an exception that an environment raised in this process."""
        return cls("raised", user_traceback(error))

    @property
    def place(self) -> str | None:
        """The line that raised. It identifies an error better than its message, which may vary."""
        lines = re.findall(r"(?m)^  File .*", self.traceback)
        return lines[-1] if lines else None


class _Request(NamedTuple):
    """A call of one of VectorEnv's methods."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def must_not_raise(self) -> bool:
        """Whether an error fails the worker. Other errors, such as get_attr's, go to the caller."""
        return self.method in ("reset", "step")

    def run(self, envs: VectorEnv) -> Any:
        return getattr(envs, self.method)(*self.args, **self.kwargs)


class _Raised(NamedTuple):
    """A child's answer to a request whose error goes to the caller."""

    error: Exception


class InlineWorker:
    """A worker in this process. It does the work when it is asked for the result."""

    def __init__(
        self, config: EnvConfig, count: int, threads: int, seed: int, native: bool
    ) -> None:
        self.envs: VectorEnv | None = None
        self._arguments = config, count, threads, seed, native

    def wait_until_built(self) -> Built:
        """Build the environments, and describe them. Raises WorkerFailure."""
        try:
            self.envs = make_vector_env(*self._arguments)
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            raise WorkerFailure.raised(error) from None
        return _describe(self.envs)

    def request(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """Ask for a method of the worker's VectorEnv to be called."""
        self._request = _Request(method, args, kwargs)

    def result(self) -> Any:
        """Return the result of the last request. Raises WorkerFailure."""
        assert self.envs
        try:
            return self._request.run(self.envs)
        except (Exception, SystemExit) as error:
            if self._request.must_not_raise and not isinstance(error, InputError):
                raise WorkerFailure.raised(error) from None
            raise

    def close(self, patience: float) -> None:
        """Close the environments."""
        if self.envs:
            with contextlib.suppress(Exception):
                self.envs.close()
            self.envs = None


class ProcessWorker:
    """A worker in a child process, with the same methods as InlineWorker."""

    envs: VectorEnv | None = None  # always None, since they are in the child

    def __init__(self, config: EnvConfig, count: int, seed: int, timeout: float) -> None:
        self._child = Child.start(_serve, config, count, seed, variables=_ONE_THREAD)
        self._timeout = timeout

    def wait_until_built(self) -> Built:
        return self._receive(max(self._timeout, START_SECONDS))

    def request(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        self._child.send((method, args, kwargs), self._timeout)

    def result(self) -> Any:
        result = self._receive(self._timeout)
        if isinstance(result, _Raised):
            raise result.error
        return result

    def close(self, patience: float) -> None:
        """Give the child `patience` seconds to close its environments, and then kill it."""
        self._child.stop(patience)

    def _receive(self, timeout: float) -> Any:
        try:
            return self._child.receive(timeout)
        except ChildFailed as error:
            pid = f"(pid {self._child.pid})"
            if isinstance(error, ChildRaised):
                raise WorkerFailure(f"{pid} raised", error.trace) from None
            if isinstance(error, ChildTimedOut):
                raise WorkerFailure(f"{pid} {error} (hardware.timeout)", is_hang=True) from None
            raise WorkerFailure(f"{pid} {error}") from None


def _serve(parent: Channel, config: EnvConfig, count: int, seed: int) -> None:
    """Build environments in a child process, and answer requests until the parent stops it."""
    with make_vector_env(config, count, seed=seed) as envs:
        envs.use_fast_rng_swap()
        parent.send(_describe(envs))
        for request in map(_Request._make, parent):
            try:
                parent.send(request.run(envs))
            except Exception as error:
                if request.must_not_raise:
                    raise
                parent.send(_Raised(_picklable(error)))


def _describe(envs: VectorEnv) -> Built:
    return Built(envs.num_envs, envs.observation_space, envs.action_space, envs.adaptation_recipe)


def _picklable(error: Exception) -> Exception:
    """Return an error as the parent can raise it, with this process's traceback as a note."""
    note = "".join(traceback.format_tb(error.__traceback__))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note(f"In the worker:\n{note.rstrip()}")
    return copy
