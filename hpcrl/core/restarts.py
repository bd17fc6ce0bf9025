"""Defines the rule for restarts: a process is started again as long as its starts lead to progress."""

import time
from dataclasses import dataclass

MAX_PAUSE = 5.0  # the most seconds between a failure and the next start
_QUICK_SECONDS = 20.0  # a process that fails sooner has probably done nothing


@dataclass
class RestartPolicy:
    """A count of starts without progress, which tells a crash loop from an occasional failure."""

    limit: int  # coordinator.max_fruitless_starts
    starts: int = 0  # since the last progress

    @property
    def is_exhausted(self) -> bool:
        return self.starts >= self.limit

    @property
    def pause(self) -> float:
        """Returns the seconds to wait before the next start, which grow with each start that fails."""
        return min(self.starts - 1, MAX_PAUSE)

    def note_start(self) -> None:
        self.starts, self._started_at = self.starts + 1, time.monotonic()

    def note_progress(self) -> None:
        self.starts = 0

    def forgive(self) -> None:
        """Removes the last start from the count, for a failure that was not the process's fault."""
        self.starts = max(0, self.starts - 1)

    def note_exit(self, *, failed: bool) -> None:
        """Counts a clean exit or a long life as progress, for a parent that cannot see its child's work."""
        if not failed or time.monotonic() - self._started_at > _QUICK_SECONDS:
            self.note_progress()
