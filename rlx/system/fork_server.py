"""Starting children quickly, as forks of a process that has done the slow imports.

multiprocessing has such a server, but ends its children with `os._exit`, which loses whatever a
user's code has written to a file and not flushed. These children exit like any Python program.
"""

import contextlib
import gc
import importlib
import math
import multiprocessing.connection
import os
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from rlx.system.children import Channel, Child, ChildFailed, StartOptions, child_main

POLL_SECONDS = 0.02


class _Started(NamedTuple):
    pid: int


class _Exited(NamedTuple):
    pid: int
    code: int


class ForkServer:
    """A process that imports the module `preloaded` once. Pass it to `Child.start` as `server`."""

    def __init__(self, preloaded: str, variables: Mapping[str, str]) -> None:
        # macOS's libraries do not survive a fork, so there each child imports for itself.
        self._modules = [preloaded] if sys.platform == "linux" else []
        self._variables = variables
        self._exit_codes: dict[int, int] = {}
        self._server = self._start()

    def fork(self, connection: socket.socket, options: StartOptions) -> "ForkedProcess":
        """Start a process that calls `child_main` with `connection`."""
        try:
            return self._request_fork(connection, options)
        except (ChildFailed, OSError):
            # The server is large and idle, so the out-of-memory killer tends to choose it.
            self._server.stop()
            self._server = self._start()
            return self._request_fork(connection, options)

    def pop_exit_code(self, pid: int) -> int | None:
        """Return the exit code of a forked process, if the server has seen it end."""
        with contextlib.suppress(ChildFailed):
            while _has_input(self._server.channel.socket, 0):
                self._receive()
        return self._exit_codes.pop(pid, None)

    def close(self) -> None:
        """End the server. The processes that it has forked keep running."""
        self._server.stop()

    def _start(self) -> Child:
        # In the foreground, so that the terminal's Ctrl-C reaches the forks. The server itself
        # installs no handlers, so the stop signals stay blocked for it.
        return Child.start(_serve, self._modules, foreground=True, variables=self._variables)

    def _request_fork(self, connection: socket.socket, options: StartOptions) -> "ForkedProcess":
        self._server.send(options)
        socket.send_fds(self._server.channel.socket, [b"\0"], [connection.fileno()])
        while not isinstance(message := self._receive(), _Started):
            pass
        return ForkedProcess(message.pid, self, self._server)

    def _receive(self) -> _Started | _Exited:
        message = self._server.receive()
        if isinstance(message, _Exited):
            self._exit_codes[message.pid] = message.code
        return message


class ForkedProcess:
    """A child of the fork server, with the methods of `subprocess.Popen` that `Child` needs."""

    def __init__(self, pid: int, server: ForkServer, server_process: Child) -> None:
        self.pid = pid
        self._server, self._server_process = server, server_process
        self._code: int | None = None

    def poll(self) -> int | None:
        """Return the exit code, or None while it runs. If it outlived the server, that is 0."""
        if self._code is None:
            is_orphan = self._server_process.poll() is not None
            self._code = self._server.pop_exit_code(self.pid)
            if self._code is None and is_orphan and not self._is_running():
                self._code = 0
        return self._code

    def wait(self, timeout: float = math.inf) -> int:
        """Wait for the exit code."""
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() >= deadline:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(POLL_SECONDS)
        return code

    def send_signal(self, number: int) -> None:
        """Send a signal, unless the process has ended."""
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _is_running(self) -> bool:
        try:
            return bool(psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return False


def _serve(parent: Channel, modules: list[str]) -> None:
    """Import the modules, then fork for each request and report each exit."""
    _preload(modules)
    while True:
        if _has_input(parent.socket, POLL_SECONDS):
            options = parent.receive()
            _has_input(parent.socket, None)
            _, descriptors, _, _ = socket.recv_fds(parent.socket, 1, 1)
            if not descriptors:
                return  # The parent died in the middle of its request.
            # The only other threads are idle ones, of libraries that are prepared for a fork.
            with warnings.catch_warnings(action="ignore"):
                pid = os.fork()
            if pid == 0:
                parent.socket.close()
                _apply(options)
                child_main(descriptors[0], options.foreground)
                return
            os.close(descriptors[0])
            parent.send(_Started(pid))
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                parent.send(_Exited(ended[0], os.waitstatus_to_exitcode(ended[1])))


def _preload(modules: list[str]) -> None:
    # A collection would only walk the libraries' objects, and make each fork copy their pages.
    gc.disable()
    for name in modules:
        # A child that needs the module meets the error again, and reports it.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()


def _apply(options: StartOptions) -> None:
    """Set up a forked process as a new interpreter would be set up."""
    sys.argv[:] = ["-c", *options.title]
    os.environ.update(options.variables)
    if not options.foreground:
        os.setsid()
    if options.output:
        with open(options.output, "ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    if options.cwd:
        os.chdir(options.cwd)


def _has_input(connection: socket.socket, timeout: float | None) -> bool:
    """Wait up to `timeout` seconds for something to read. A closed socket has nothing."""
    return connection.fileno() >= 0 and bool(multiprocessing.connection.wait([connection], timeout))
