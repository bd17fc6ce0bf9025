"""The clock by which hpcrl times its peers. Tests hand in one that they move themselves."""

import time
from collections.abc import Callable

Clock = Callable[[], float]  # returns seconds since some fixed moment


class AwakeClock:
    """Counts the seconds that this process was awake, so that after a suspension no peer looks overdue.

    It must be read at least once a second, because it takes a longer gap for a suspension.
    """

    def __init__(self) -> None:
        self._last, self._awake = time.monotonic(), 0.0

    def __call__(self) -> float:
        last, self._last = self._last, time.monotonic()
        self._awake += min(self._last - last, 1.0)
        return self._awake
