"""What Ctrl-C and its relatives do."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

# Launchers such as `uv run` pass on the Ctrl-C that the terminal has already delivered.
_ECHO_SECONDS = 0.1
_FOR_EVER = 1e9


class Abandoned(BaseException):
    """Raised into work that is still going when the grace after a stop signal has run out."""


class StopRequest:
    """A flag that asks training to save and stop. Signals raise it while `listening`."""

    def __init__(self, *, may_exit: bool = True) -> None:
        """A second Ctrl-C ends the process if it `may_exit`, and else ends the wait for a save."""
        self.signal: int | None = None
        self.on_second_interrupt: Callable[[], object] = lambda: None
        self._may_exit = may_exit
        self._first_interrupt: float | None = None
        self._grace: float | None = None
        self._requested_at = 0.0

    @contextlib.contextmanager
    def listening(self) -> Iterator["StopRequest"]:
        """Handle the stop signals inside the block. Only the main thread can."""
        if threading.current_thread() is not threading.main_thread():
            yield self
            return
        before = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGALRM)}
        handle_stop_signals(self._on_signal)
        try:
            yield self
        finally:
            for number, handler in before.items():
                # None is a handler that was not installed from Python, and cannot be put back.
                if number != signal.SIGALRM or self.signal:
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @property
    def exit_code(self) -> int:
        """The exit code of a process that this request has stopped."""
        return 128 + (self.signal or signal.SIGTERM)

    @contextlib.contextmanager
    def abandon_after(self, grace: float) -> Iterator[None]:
        """Raise Abandoned inside the block if it still runs `grace` seconds after a signal."""
        outer, self._grace = self._grace, grace
        try:
            self._set_alarm()
            yield
        finally:
            self._grace = outer
            self._set_alarm()

    def uninterrupted(self) -> contextlib.AbstractContextManager[None]:
        """Let a block run to its end, whatever signal has come."""
        return self.abandon_after(float("inf"))

    def _set_alarm(self) -> None:
        if self.signal is not None:
            left = (self._grace or 0.0) - (time.monotonic() - self._requested_at)
            armed = self._grace not in (None, float("inf"))
            # It repeats, in case a user's bare `except:` swallows the first.
            signal.setitimer(signal.ITIMER_REAL, max(left, 1e-3) if armed else 0, 0.5)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if number == signal.SIGINT:
            self._first_interrupt = self._first_interrupt or now
            if now - self._first_interrupt > _ECHO_SECONDS and not self._may_exit:
                self._requested_at = -_FOR_EVER
                self._set_alarm()
            elif now - self._first_interrupt > _ECHO_SECONDS:
                with contextlib.suppress(Exception):
                    self.on_second_interrupt()
                os._exit(128 + number)
        if self.signal is None:
            # Only now, so that until a stop the alarm is free for the program that called rlx.
            signal.signal(signal.SIGALRM, self._on_grace_over)
            self.signal, self._requested_at = number, now
            self._set_alarm()

    def _on_grace_over(self, number: int, frame: FrameType | None) -> None:
        if self._grace not in (None, float("inf")):
            raise Abandoned


def exit_on_stop_signals() -> None:
    """Exit at once on a stop signal: for start-up, when there is nothing to save."""
    handle_stop_signals(lambda number, frame: os._exit(128 + number))


def ignore_stop_signals() -> None:
    """Ignore stop signals: for helpers, which their trainer needs until it has saved."""
    handle_stop_signals(signal.SIG_IGN)


def handle_stop_signals(handler: Any) -> None:
    """Give every stop signal this handler, except a SIGHUP that nohup has turned off."""
    for number in STOP_SIGNALS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
