"""Starting child processes that never outlive this one."""

import contextlib
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from rlx.system.console import JOB_LABEL_VARIABLE
from rlx.system.cores import CORES_VARIABLE, OWN_SPINNING_VARIABLE, SLOT_VARIABLE
from rlx.system.signals import STOP_SIGNALS

# Imports from a cluster's shared disk can take far longer than any step.
START_SECONDS = 60.0
_MARK_PREFIX = "RLX_STARTED_BY_"


_is_guarded: ContextVar[bool] = ContextVar("is_guarded", default=False)


@contextlib.contextmanager
def guarding_descendants() -> Iterator[None]:
    """Whatever is started inside the block ends with it, even if this process is killed.

    Inside another such block, it ends with that one.
    """
    if _is_guarded.get():
        yield
        return
    mark = _MARK_PREFIX + secrets.token_hex(8)
    script = Path(__file__).with_name("guard.py")
    # The guard inherits blocked signals and keeps them so.
    with _stop_signals_blocked():
        guard = subprocess.Popen(
            [sys.executable, "-P", script, str(os.getpid()), mark],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    os.environ[mark] = "1"
    token = _is_guarded.set(True)
    try:
        yield
    finally:
        _is_guarded.reset(token)
        del os.environ[mark]
        guard.communicate()


@contextlib.contextmanager
def without_own_variables(*others: str) -> Iterator[None]:
    """What is started inside the block outlives this process, and has none of its limits."""
    own = (_MARK_PREFIX, CORES_VARIABLE, JOB_LABEL_VARIABLE, SLOT_VARIABLE, OWN_SPINNING_VARIABLE)
    names = {name for name in os.environ if name.startswith(own) or name in others}
    names |= {"GOMP_SPINCOUNT"} & os.environ.keys() if OWN_SPINNING_VARIABLE in names else set()
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


def start_module(
    module: str, arguments: Sequence[object], variables: Mapping[str, str] = {}, **options: Any
) -> subprocess.Popen[bytes]:
    """Run one of rlx's modules in a new process that can import what this one can.

    It starts with the stop signals blocked, so that none meets it before it has handlers.
    """
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with _stop_signals_blocked():
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": search_path, **variables},
            stdin=subprocess.DEVNULL,
            **options,
        )


def end_group(process: subprocess.Popen[bytes]) -> None:
    """Kill a child that was given a session of its own, and all that it started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def describe_exit(code: int) -> str:
    """How a process ended, in words that follow its name."""
    if code >= 0:
        return f"exited with code {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}" + (" (out of memory?)" if -code == signal.SIGKILL else "")


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
