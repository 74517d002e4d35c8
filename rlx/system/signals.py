"""Handling Ctrl-C, SIGTERM and the other signals that ask a run to stop."""

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Self

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

# Launchers such as `uv run` forward the Ctrl-C that the terminal has already delivered. Two
# interrupts this close together count as one.
_ECHO_SECONDS = 0.1

Handler = Callable[[int, FrameType | None], object] | signal.Handlers


class Abandoned(BaseException):
    """Raised inside work that is still running when its grace period after a stop signal ends."""


class StopRequest:
    """A flag that asks training to save and stop. While `listening`, stop signals set it.

    :param may_exit: If True, a second Ctrl-C exits the process at once. If False, it only ends
        the current grace period (see `abandon_after`).
    """

    def __init__(self, *, may_exit: bool = True) -> None:
        self.signal: int | None = None  # the first stop signal received
        self.on_second_interrupt: Callable[[], object] = lambda: None
        self._may_exit = may_exit
        self._first_interrupt_time: float | None = None
        self._request_time = 0.0
        self._grace = math.inf

    @contextlib.contextmanager
    def listening(self) -> Iterator[Self]:
        """Handle the stop signals inside the block. Outside the main thread, this does nothing."""
        if threading.current_thread() is not threading.main_thread():
            yield self
            return
        previous = {number: signal.getsignal(number) for number in (*STOP_SIGNALS, signal.SIGALRM)}
        handle_stop_signals(self._on_signal)
        try:
            yield self
        finally:
            for number, handler in previous.items():
                if number != signal.SIGALRM or self.signal:
                    # None stands for a handler installed from C, which cannot be restored.
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @property
    def exit_code(self) -> int:
        """The exit code of a process that this request has stopped."""
        return 128 + (self.signal or signal.SIGTERM)

    @contextlib.contextmanager
    def abandon_after(self, grace: float) -> Iterator[None]:
        """Raise Abandoned inside the block if it still runs `grace` seconds after a signal."""
        outer_grace, self._grace = self._grace, grace
        try:
            self._set_alarm()
            yield
        finally:
            self._grace = outer_grace
            self._set_alarm()

    def uninterrupted(self) -> contextlib.AbstractContextManager[None]:
        """Let a block run to its end, even inside `abandon_after`."""
        return self.abandon_after(math.inf)

    def _set_alarm(self) -> None:
        if self.signal is None:
            return
        if self._grace == math.inf:
            signal.setitimer(signal.ITIMER_REAL, 0)
        else:
            remaining = self._request_time + self._grace - time.monotonic()
            # The alarm repeats, in case a user's bare `except:` swallows the first Abandoned.
            signal.setitimer(signal.ITIMER_REAL, max(remaining, 1e-3), 0.5)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        if number == signal.SIGINT:
            self._first_interrupt_time = self._first_interrupt_time or now
            if now - self._first_interrupt_time > _ECHO_SECONDS:
                self._on_second_interrupt()
        if self.signal is None:
            # Until a stop is requested, the alarm stays free for the program that called rlx.
            signal.signal(signal.SIGALRM, self._on_alarm)
            self.signal, self._request_time = number, now
            self._set_alarm()

    def _on_second_interrupt(self) -> None:
        if self._may_exit:
            with contextlib.suppress(Exception):
                self.on_second_interrupt()
            os._exit(128 + signal.SIGINT)
        self._request_time = -math.inf  # Every grace period is over.
        self._set_alarm()

    def _on_alarm(self, number: int, frame: FrameType | None) -> None:
        if self._grace != math.inf:
            raise Abandoned


def exit_on_stop_signals() -> None:
    """Exit at once on a stop signal. For start-up, when there is nothing to save yet."""
    handle_stop_signals(lambda number, frame: os._exit(128 + number))


def ignore_stop_signals() -> None:
    """Ignore stop signals. For helper processes, which their trainer needs until it has saved."""
    handle_stop_signals(signal.SIG_IGN)


def handle_stop_signals(handler: Handler) -> None:
    """Install `handler` for every stop signal and unblock them. Under nohup, SIGHUP stays off."""
    for number in STOP_SIGNALS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


@contextlib.contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Delay the stop signals until the end of the block."""
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
