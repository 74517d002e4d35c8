"""Measuring how long something has been waiting or stuck, without counting Ctrl-Z or sleep."""

import contextlib
import gc
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from types import FrameType

_LONGEST_GAP = 1.5
_POLL_SECONDS = 0.5
# The packages that hold training's loops. A loop may run for long, but each call in it is short.
_LOOP_PACKAGES = ("rlx.", "stable_baselines3.", "sb3_contrib.")
# Wrappers do not count as such loops, because a user's endless loop may be calling them.
_WRAPPER_MODULES = ("rlx.envs.wrappers", "stable_baselines3.common.atari_wrappers")
# A wait for a child process has a timeout of its own.
_WAITING_MODULE = "rlx.system.children"

_stack_lock = threading.Lock()

log = logging.getLogger(__name__)


class AwakeClock:
    """A clock that stands still while the process is suspended by Ctrl-Z or a laptop's sleep.

    Read it at least once a second: it takes any longer gap between readings for a suspension.
    """

    def __init__(self, start: float = 0.0) -> None:
        self._seconds = start
        self._last_reading = time.monotonic()
        self._lock = threading.RLock()

    def now(self) -> float:
        """Return the seconds counted so far."""
        with self._lock:
            reading = time.monotonic()
            self._seconds += min(reading - self._last_reading, _LONGEST_GAP)
            self._last_reading = reading
            return self._seconds

    def set(self, seconds: float) -> None:
        """Continue counting from `seconds`."""
        with self._lock:
            self._seconds, self._last_reading = seconds, time.monotonic()


class ChangeTimer:
    """Measures the time since a polled value last changed."""

    def __init__(self) -> None:
        self._clock = AwakeClock()
        self._value: object = None
        self._since = self._clock.now()

    def seconds(self, value: object) -> float:
        """Return for how long `value` has been the same. None means idle, and gives 0."""
        now = self._clock.now()
        if value is None or value != self._value:
            self._value, self._since = value, now
        return now - self._since


class StallWatch:
    """Measures how long the thread that created it has been inside one call.

    Another thread calls `poll`, which samples the stack. So any call that hangs is noticed,
    without being marked in advance.
    """

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._timer = ChangeTimer()
        self._pauses = 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Do not count the time inside the block, for a wait that is watched in another way."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def poll(self) -> tuple[float, str]:
        """Return the seconds spent in the current call, and its function, file and line."""
        frames = _stack_of(self._thread)
        depth = next((index for index, frame in enumerate(frames) if _is_loop(frame)), None)
        if depth is None or self._pauses or _module_of(frames[depth]) == _WAITING_MODULE:
            return self._timer.seconds(None), ""
        # A call is identified by its frame and the instruction that made it. A slow import counts
        # as progress for as long as new modules appear.
        call = frames[max(depth - 1, 0)], frames[depth].f_lasti, len(sys.modules)
        shown = next((frame for frame in frames[: depth + 1] if not _is_stdlib(frame)), frames[0])
        place = f"{os.path.basename(shown.f_code.co_filename)}, line {shown.f_lineno}"
        return self._timer.seconds(call), f"{shown.f_code.co_name} ({place})"


@contextlib.contextmanager
def warn_of_stalls(watch: StallWatch, timeout: float) -> Iterator[None]:
    """Log a warning for each call in the block that outlasts `timeout`. For unsupervised runs."""
    ended = threading.Event()

    def poll() -> None:
        has_warned = False
        while not ended.wait(_POLL_SECONDS):
            seconds, place = watch.poll()
            if seconds > timeout and not has_warned:
                log.warning(
                    "Training has been stuck in %s for %g s (hardware.timeout). "
                    "With hardware.vec=process, rlx replaces an environment that hangs.",
                    place,
                    timeout,
                )
            has_warned = seconds > timeout

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _stack_of(thread: int) -> list[FrameType]:
    """Return another thread's stack, innermost frame first."""
    # Python 3.11 may collect garbage while it creates a frame object. A finaliser can then let the
    # other thread return from that frame, and the object points into freed memory: a segfault.
    with _stack_lock:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            top = sys._current_frames().get(thread)
            return [frame for frame, _ in traceback.walk_stack(top)] if top else []
        finally:
            if was_collecting:
                gc.enable()


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_loop(frame: FrameType) -> bool:
    module = _module_of(frame)
    return module.startswith(_LOOP_PACKAGES) and module not in _WRAPPER_MODULES


def _is_stdlib(frame: FrameType) -> bool:
    return _module_of(frame).partition(".")[0] in sys.stdlib_module_names
