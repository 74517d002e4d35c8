"""Starting a child process, exchanging messages with it, and ending it.

    def serve(parent: Channel, offset: int) -> None:
        for number in parent:
            parent.send(number + offset)

    with Child.start(serve, 10) as child:
        child.send(1)
        assert child.receive(timeout=60) == 11

multiprocessing does not fit: it imports the user's main script again in each child, and its pipes
cannot time out in the middle of a message.
"""

import contextlib
import faulthandler
import math
import os
import pickle
import runpy
import secrets
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from rlx.errors import InputError, user_traceback
from rlx.system import objects
from rlx.system.clock import AwakeClock
from rlx.system.console import JOB_LABEL_VARIABLE, ignore_broken_pipes
from rlx.system.resources import CORES_VARIABLE, OWN_SPINNING_VARIABLE, SLOT_VARIABLE
from rlx.system.signals import ignore_stop_signals, stop_signals_blocked

if TYPE_CHECKING:
    from rlx.system.fork_server import ForkedProcess, ForkServer

# The time that a child gets to start. Imports from a cluster's shared disk can be very slow.
START_SECONDS = 60.0
_EXIT_SECONDS = 2.0
_POLL_SECONDS = 0.2
_LENGTH = struct.Struct("<Q")
_STDOUT, _STDERR = 1, 2
_MARK_PREFIX = "RLX_STARTED_BY_"

_is_guarded: ContextVar[bool] = ContextVar("is_guarded", default=False)


class ChannelClosed(Exception):
    """The process at the other end has closed the channel, or has died."""


class ChildFailed(Exception):
    """A child gave no answer. The message follows the child's name: "exited with code 3"."""


class ChildTimedOut(ChildFailed):
    """A child is still running, but did not answer in time."""


class ChildExited(ChildFailed):
    """A child ended without an answer."""


class ChildRaised(ChildFailed):
    """A child's function raised an exception. `trace` is the traceback, as text."""

    def __init__(self, trace: str) -> None:
        super().__init__(f"raised:\n{trace}")
        self.trace = trace


class _Error(NamedTuple):
    """The last message of a child whose function raised: an InputError, or else a traceback."""

    cause: InputError | str


class Channel:
    """One end of a connection that carries pickled messages. Iterating ends when it is closed.

    A timeout counts only the seconds in which this process was running, so Ctrl-Z causes none.
    """

    def __init__(
        self, connection: socket.socket, is_peer_alive: Callable[[], bool] = lambda: True
    ) -> None:
        self.socket = connection
        self.socket.settimeout(_POLL_SECONDS)
        self._is_peer_alive = is_peer_alive

    def __iter__(self) -> Iterator[Any]:
        with contextlib.suppress(ChannelClosed):
            while True:
                yield self.receive()

    def send(self, message: object, timeout: float = math.inf) -> None:
        """Send a message. Raises ChannelClosed or TimeoutError."""
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._transfer(self.socket.send, memoryview(_LENGTH.pack(len(body)) + body), timeout)

    def receive(self, timeout: float = math.inf) -> Any:
        """Return the next message. Raises ChannelClosed or TimeoutError."""
        header = bytearray(_LENGTH.size)
        self._transfer(self.socket.recv_into, memoryview(header), timeout)
        body = bytearray(_LENGTH.unpack(header)[0])
        self._transfer(self.socket.recv_into, memoryview(body), timeout)
        return pickle.loads(body)

    def close(self) -> None:
        """Close the connection, even if a forked process holds a copy of this end."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()

    def _transfer(self, move: Callable[[Any], int], remaining: memoryview, timeout: float) -> None:
        silence, is_peer_alive = None, True
        while remaining:
            try:
                moved = move(remaining)
            except TimeoutError:
                # A dead peer's own forks can keep its end open. The transfer is tried once more
                # after the death, because the peer may have sent a last message.
                if not is_peer_alive:
                    raise ChannelClosed from None
                is_peer_alive = self._is_peer_alive()
                silence = silence or AwakeClock(_POLL_SECONDS)
                if is_peer_alive and silence.now() >= timeout:
                    raise
                continue
            except ConnectionError:
                raise ChannelClosed from None
            if not moved:
                raise ChannelClosed
            remaining = remaining[moved:]


class Child:
    """A function that runs in another process. As a context manager, it is stopped at the end.

    Start children inside `kill_descendants_on_exit`, so that they end even if this process is
    killed.
    """

    def __init__(
        self,
        process: "subprocess.Popen[bytes] | ForkedProcess",
        connection: socket.socket,
        foreground: bool,
    ) -> None:
        self.pid = process.pid
        self.channel = Channel(connection, lambda: process.poll() is None)
        self._process, self._foreground = process, foreground

    @classmethod
    def start(
        cls,
        function: Callable[..., object],
        *arguments: object,
        foreground: bool = False,
        variables: Mapping[str, str] = {},
        output: Path | None = None,
        cwd: Path | str | None = None,
        title: Sequence[object] = (),
        server: "ForkServer | None" = None,
    ) -> Self:
        """Call `function(parent, *arguments)` in a new process. `parent` is a Channel to this one.

        The function and its arguments are pickled. The child can import what this process can.

        By default the child is a helper. It has a process group of its own and ignores stop
        signals, since its parent may need it in order to save. What it prints goes to standard
        error, and its exceptions come out of `receive`.

        :param foreground: The child is part of the user's command instead, like a rank. It shares
            standard output and Ctrl-C with this process, and prints its own tracebacks. Stop
            signals are blocked until it installs handlers.
        :param variables: Environment variables to add.
        :param output: A file to which standard output and standard error are appended.
        :param cwd: The working directory.
        :param title: The words that `ps` shows. By default, the name of the function's module.
        :param server: Fork the child from this server, which has done the slow imports already.
            Those libraries have also read their environment variables already.
        """
        title = [str(word) for word in title or [function.__module__]]
        options = StartOptions(title, foreground, dict(variables), output, cwd)
        ours, theirs = socket.socketpair()
        with theirs:
            process = server.fork(theirs, options) if server else _spawn(theirs, options)
        child = cls(process, ours, foreground)
        task = pickle.dumps((function, arguments), pickle.HIGHEST_PROTOCOL)
        child.send((task, objects.for_child(task + str(title).encode())), START_SECONDS)
        return child

    @classmethod
    def start_command(
        cls,
        words: Sequence[object],
        *,
        variables: Mapping[str, str] = {},
        output: Path | None = None,
        cwd: Path | str | None = None,
        server: "ForkServer | None" = None,
    ) -> Self:
        """Run the command `rlx WORDS` in the foreground. It answers only with its exit code."""
        child = cls.start(
            _run_command,
            foreground=True,
            variables=variables,
            output=output,
            cwd=cwd,
            title=["rlx", *words],
            server=server,
        )
        child.channel.close()
        return child

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def send(self, message: object, timeout: float = math.inf) -> None:
        """Send a message. If the child has died or hangs, the next `receive` reports that."""
        with contextlib.suppress(TimeoutError, ChannelClosed):
            self.channel.send(message, timeout)

    def receive(self, timeout: float = math.inf) -> Any:
        """Return the child's next message. Raises ChildFailed, or the child's own InputError."""
        try:
            message = self.channel.receive(timeout)
        except TimeoutError:
            raise ChildTimedOut(f"was silent for {timeout:g} s") from None
        except ChannelClosed:
            raise ChildExited(describe_exit(self.stop(_EXIT_SECONDS))) from None
        if isinstance(message, _Error):
            raise ChildRaised(message.cause) if isinstance(message.cause, str) else message.cause
        return message

    def poll(self) -> int | None:
        """Return the exit code, or None while the child runs. A signal gives a negative code."""
        return self._process.poll()

    def wait(self) -> int:
        """Wait for the child to end, and return its exit code."""
        return self._process.wait()

    def terminate(self) -> None:
        """Ask a foreground child to save and stop, by SIGTERM."""
        self._process.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Kill the child, and a helper's whole process group. Any thread may call this."""
        self._process.send_signal(signal.SIGKILL)
        if not self._foreground:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def stop(self, patience: float = 0.0) -> int:
        """Close the channel, kill the child after `patience` seconds, and return its exit code."""
        self.channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience)
        self.kill()
        return self.wait()


def describe_exit(code: int) -> str:
    """Return how a process ended, as words that follow its name: "was killed by SIGSEGV"."""
    if code >= 0:
        return f"exited with code {code}"
    names = {number.value: number.name for number in signal.Signals}
    hint = " (out of memory?)" if -code == signal.SIGKILL else ""
    return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"


class StartOptions(NamedTuple):
    """How a child's process is set up. `Child.start` describes the fields."""

    title: list[str]
    foreground: bool
    variables: dict[str, str]
    output: Path | None
    cwd: Path | str | None


def _spawn(connection: socket.socket, options: StartOptions) -> subprocess.Popen[bytes]:
    """Start a new interpreter, which calls `child_main`."""
    arguments = connection.fileno(), options.foreground
    program = f"from {__name__} import child_main; child_main{arguments}"
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    output = open(options.output, "ab") if options.output else None  # noqa: SIM115
    # The child inherits the blocked signals, so none can reach it before it has handlers.
    with output or contextlib.nullcontext(), stop_signals_blocked():
        return subprocess.Popen(
            [sys.executable, "-P", "-c", program, *options.title],
            env={**os.environ, "PYTHONPATH": search_path, **options.variables},
            cwd=options.cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[connection.fileno()],
            start_new_session=not options.foreground,
        )


def child_main(descriptor: int, foreground: bool) -> None:
    """Receive a function through the socket `descriptor` and call it. Every child starts here."""
    del sys.argv[0]  # Leaves the title.
    os.set_inheritable(descriptor, False)
    parent = Channel(socket.socket(fileno=descriptor))
    if not foreground:
        ignore_stop_signals()
        # What a helper prints must not mix with a command's results, such as JSON.
        os.dup2(_STDERR, _STDOUT)
        ignore_broken_pipes()
        faulthandler.enable()
    # If the parent has gone, nobody is left to report to.
    with parent.socket, contextlib.suppress(ChannelClosed):
        try:
            task, inherited = parent.receive()
            objects.inherit(*inherited)
            function, arguments = pickle.loads(task)
            function(parent, *arguments)
        except Exception as error:
            if foreground:
                raise
            parent.send(_Error(error if isinstance(error, InputError) else user_traceback(error)))


def _run_command(parent: Channel) -> None:
    """Run the command whose words are this process's title."""
    runpy.run_module("rlx", run_name="__main__", alter_sys=True)


@contextlib.contextmanager
def kill_descendants_on_exit() -> Iterator[None]:
    """Kill every process started inside the block when the block ends or this process dies.

    The processes inherit a mark in their environment, and a small guard process kills all that
    carry it. Unlike a parent-death signal, that also reaches the simulators and encoders that
    children start. If blocks are nested, only the outermost has an effect.
    """
    if _is_guarded.get():
        yield
        return
    mark = _MARK_PREFIX + secrets.token_hex(8)
    # The guard inherits the blocked signals, and never unblocks them.
    with stop_signals_blocked():
        guard = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("guard.py"), str(os.getpid()), mark],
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
def detached_environment(*also_hidden: str) -> Iterator[None]:
    """Hide rlx's own environment variables, and those in `also_hidden`, inside the block.

    A process started inside the block outlives this one, and inherits none of its limits.
    """
    own = (_MARK_PREFIX, CORES_VARIABLE, JOB_LABEL_VARIABLE, SLOT_VARIABLE, OWN_SPINNING_VARIABLE)
    if OWN_SPINNING_VARIABLE in os.environ:
        also_hidden += ("GOMP_SPINCOUNT",)
    names = [name for name in os.environ if name.startswith(own) or name in also_hidden]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)
