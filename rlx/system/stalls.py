"""Noticing from another thread that a thread has stopped getting anywhere."""

import contextlib
import gc
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

from rlx.system.clock import AwakeClock, Unchanged

# The loops of training. However long one takes, each call that it makes is short.
_LOOPS = ("rlx.", "stable_baselines3.", "sb3_contrib.")
# These lie inside an environment, where a loop of the user's may call them for ever.
_WRAPPERS = ("rlx.envs.wrappers", "stable_baselines3.common.atari_wrappers")
_WAITS_WITH_A_LIMIT = "rlx.envs.vector.channel"
_POLL_SECONDS = 0.5
_reading_stack = threading.Lock()

log = logging.getLogger(__name__)


class StallWatch:
    """Times how long the thread that made it has been in one call, whatever that call is."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._in_call = Unchanged(AwakeClock())
        self._pauses = 0

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """The block waits for something that is watched in another way."""
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1

    def poll(self) -> tuple[float, str]:
        """The seconds spent in the current call, and where in the code it is."""
        frames = _frames_of(self._thread)
        depth = next((at for at, frame in enumerate(frames) if _is_loop(frame)), None)
        if depth is None or self._pauses or _module(frames[depth]) == _WAITS_WITH_A_LIMIT:
            return self._in_call.seconds(None), ""
        # Each call has a frame of its own. A slow import is getting somewhere while modules come.
        call = frames[max(depth - 1, 0)], frames[depth].f_lasti, len(sys.modules)
        own = (each for each in frames[: depth + 1] if not _is_standard(each))
        frame = next(own, frames[0])
        place = f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}"
        return self._in_call.seconds(call), f"{frame.f_code.co_name} ({place})"


@contextlib.contextmanager
def warning_of_stalls(watch: StallWatch, timeout: float) -> Iterator[None]:
    """Warn of each call in the block that outlasts `timeout`, where no supervisor would."""
    ended = threading.Event()

    def poll() -> None:
        has_warned = False
        while not ended.wait(_POLL_SECONDS):
            seconds, place = watch.poll()
            if seconds > timeout and not has_warned:
                log.warning(
                    "Training has been stuck in %s for %g s (hardware.timeout). "
                    "With hardware.vec=process, rlx replaces an environment that hangs.",
                    *(place, timeout),
                )
            has_warned = seconds > timeout

    thread = threading.Thread(target=poll, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _frames_of(thread: int) -> list[FrameType]:
    """Another thread's stack, innermost frame first."""
    # Python 3.11 may collect garbage as it makes a frame object. A finaliser then lets the other
    # thread return from that frame, and the object points into freed memory: a segfault.
    with _reading_stack:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            top = sys._current_frames().get(thread)
            return [frame for frame, _ in traceback.walk_stack(top)] if top else []
        finally:
            if was_collecting:
                gc.enable()


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_loop(frame: FrameType) -> bool:
    return _module(frame).startswith(_LOOPS) and _module(frame) not in _WRAPPERS


def _is_standard(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] in sys.stdlib_module_names
