"""Starting processes as forks of one that has the imports done.

multiprocessing has such a server, but ends its children with `os._exit`, which would lose what a
user's code has written to a file and not flushed. These exit as any Python program does.
"""

import contextlib
import gc
import importlib
import os
import runpy
import signal
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

import psutil

from rlx.system.children import start_module

POLL_SECONDS = 0.02

_Request = tuple[str, list[str], dict[str, str], Path | None]


class ForkServer:
    """A process that imports the module `preloaded` once, and then forks on request."""

    def __init__(self, preloaded: str, variables: Mapping[str, str]) -> None:
        # macOS's libraries do not survive a fork, so there each child imports for itself.
        self._modules = [preloaded] if sys.platform == "linux" else []
        self._variables = variables
        self._exit_codes: dict[int, int] = {}
        self._start()

    def start_module(
        self,
        module: str,
        arguments: Sequence[object],
        variables: Mapping[str, str] = {},
        output: Path | None = None,
    ) -> "Fork":
        """Do as `python -m module` does. Both streams are appended to `output`, if it is given."""
        request: _Request = module, list(map(str, arguments)), dict(variables), output
        try:
            return self._fork(request)
        except (EOFError, OSError):
            # The server is large and idle, which makes it an out-of-memory killer's choice.
            self.close()
            self._start()
            return self._fork(request)

    def take_exit_code(self, pid: int) -> int | None:
        """That of a child that has ended, if the server has lived to see it."""
        with contextlib.suppress(EOFError, OSError):
            while self._connection.poll():
                self._receive()
        return self._exit_codes.pop(pid, None)

    def close(self) -> None:
        """End the server. Its children go on."""
        self._connection.close()
        self.process.kill()
        self.process.wait()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            arguments = [theirs.fileno(), *self._modules]
            self.process = start_module(
                __name__, arguments, self._variables, pass_fds=[theirs.fileno()]
            )

    def _fork(self, request: _Request) -> "Fork":
        self._connection.send(request)
        while (pid := self._receive()) is None:
            pass
        return Fork(self, pid)

    def _receive(self) -> int | None:
        """Read one message, and return the process id if it is that of a new child."""
        pid, code = self._connection.recv()
        if code is None:
            return int(pid)
        self._exit_codes[pid] = code
        return None


class Fork:
    """A child of the server, with the methods that Popen has for its own."""

    def __init__(self, server: ForkServer, pid: int) -> None:
        self.pid = pid
        self._server, self._parent = server, server.process
        self._code: int | None = None

    def poll(self) -> int | None:
        """The exit code, or None while it runs. One that outlived its server has 0."""
        if self._code is None:
            is_orphan = self._parent.poll() is not None
            self._code = self._server.take_exit_code(self.pid)
            if self._code is None and is_orphan and not self._is_running():
                self._code = 0
        return self._code

    def wait(self) -> int:
        """Return the exit code once there is one."""
        while (code := self.poll()) is None:
            time.sleep(POLL_SECONDS)
        return code

    def terminate(self) -> None:
        """Send SIGTERM."""
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)

    def _is_running(self) -> bool:
        try:
            return bool(psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            return False


def _serve(connection: Connection) -> _Request:
    """Fork for each request and report each exit. It returns only in a child."""
    while True:
        if connection.poll(POLL_SECONDS):
            request: _Request = connection.recv()
            # The only other threads are the idle ones of libraries that prepare for a fork.
            with warnings.catch_warnings(action="ignore"):
                pid = os.fork()
            if not pid:
                return request
            connection.send((pid, None))
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                connection.send((ended[0], os.waitstatus_to_exitcode(ended[1])))


def main() -> None:
    """Serve on the socket that the command line names. The stop signals stay blocked."""
    descriptor, *modules = sys.argv[1:]
    # Collecting would only walk the libraries' objects, and make each child copy their pages.
    gc.disable()
    for name in modules:
        # A child that needs the module meets the error again, and reports it.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    gc.freeze()
    gc.enable()
    try:
        with Connection(int(descriptor)) as connection:
            module, arguments, variables, output = _serve(connection)
    except (EOFError, ConnectionError):
        return
    os.environ.update(variables)
    if output:
        with open(output, "ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    sys.argv[1:] = arguments
    sys.modules.pop(module, None)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
