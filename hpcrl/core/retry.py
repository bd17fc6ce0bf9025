"""The one way to do something again after a pause: resend a question, poll a file or repeat a duty."""

import math
import time
from collections.abc import Iterator

from hpcrl.core.clock import Clock


class Retry:
    """Allows an attempt at once, and then one after each pause of `seconds`."""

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
        """For a loop that must not block: says whether to try now, and if so starts the next pause."""
        if is_due := self._clock() >= self._last + self._seconds:
            self.postpone()
        return is_due

    def attempts(self, timeout: float, longest_pause: float = 0.0) -> Iterator[None]:
        """Yields once for each attempt, and sleeps between them. The pause doubles up to `longest_pause`."""
        deadline, pause = self._clock() + timeout, self._seconds
        yield
        while (left := deadline - self._clock()) > 0:
            time.sleep(min(pause, left))
            pause = max(pause, min(2 * pause, longest_pause))
            yield
