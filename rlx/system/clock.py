"""A clock that stands still while the process does."""

import threading
import time

_LONGEST_GAP = 1.5


class AwakeClock:
    """Counts seconds, but not those spent under Ctrl-Z or in a laptop's sleep.

    Its owner reads it at least once a second, so a longer gap between readings was such a pause.
    """

    def __init__(self, start: float = 0.0) -> None:
        self._seconds = start
        self._last_reading = time.monotonic()
        self._lock = threading.RLock()

    def now(self) -> float:
        """The seconds so far."""
        with self._lock:
            reading = time.monotonic()
            self._seconds += min(reading - self._last_reading, _LONGEST_GAP)
            self._last_reading = reading
            return self._seconds

    def set(self, seconds: float) -> None:
        """Go on counting from `seconds`."""
        with self._lock:
            self._seconds, self._last_reading = seconds, time.monotonic()


class Unchanged:
    """Times how long something has stayed the same. None stands for "nothing is under way"."""

    def __init__(self, clock: AwakeClock) -> None:
        self._clock = clock
        self._value: object = None
        self._since = clock.now()

    def seconds(self, value: object) -> float:
        """For how long `value` has been what it is now."""
        now = self._clock.now()
        if value is None or value != self._value:
            self._value, self._since = value, now
        return now - self._since
