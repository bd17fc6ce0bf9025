"""Defines `Retry`, the timer for resending requests, polling and periodic tasks."""

import math
import time
from collections.abc import Iterator

from hpcrl.core.clock import Clock


class Retry:
    """A timer that allows one attempt at once, and then one after each pause of `seconds`."""

    def __init__(self, seconds: float, clock: Clock = time.monotonic) -> None:
        self._seconds, self._clock = seconds, clock
        self.reset()

    def reset(self) -> None:
        """Makes the next attempt due at once."""
        self._last = -math.inf

    def postpone(self) -> None:
        """Starts a new pause now."""
        self._last = self._clock()

    def is_due(self) -> bool:
        """Returns whether an attempt is due, and if so starts the next pause. It never blocks."""
        if is_due := self._clock() >= self._last + self._seconds:
            self.postpone()
        return is_due

    def attempts(self, timeout: float, longest_pause: float = 0.0) -> Iterator[None]:
        """Yields once for each attempt until `timeout` seconds have passed, and sleeps in between.

        The pause doubles after each attempt, up to `longest_pause` seconds. By default it stays constant.
        """
        deadline, pause = self._clock() + timeout, self._seconds
        yield
        while (left := deadline - self._clock()) > 0:
            time.sleep(min(pause, left))
            pause = max(pause, min(2 * pause, longest_pause))
            yield
