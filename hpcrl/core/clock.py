"""Defines the clock that timeouts are measured with. Tests pass in a clock that they advance themselves."""

import time
from collections.abc import Callable

Clock = Callable[[], float]  # returns seconds since some fixed moment


class AwakeClock:
    """A clock that skips the time for which this process was suspended, so that no peer looks overdue.

    Read it at least once a second, because a longer gap between two readings counts as one second.
    """

    def __init__(self) -> None:
        self._last, self._awake = time.monotonic(), 0.0

    def __call__(self) -> float:
        last, self._last = self._last, time.monotonic()
        self._awake += min(self._last - last, 1.0)
        return self._awake
