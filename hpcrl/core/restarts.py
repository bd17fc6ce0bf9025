"""The one rule for restarting: a process is started again for as long as its starts lead to progress."""

import time
from dataclasses import dataclass

MAX_PAUSE = 5.0  # seconds between two starts
_QUICK_SECONDS = 20.0  # a process that fails sooner has probably done nothing


@dataclass
class RestartPolicy:
    """Tells a crash loop from a process that has a fault now and then."""

    limit: int  # coordinator.max_fruitless_starts
    starts: int = 0  # since the last progress

    @property
    def is_exhausted(self) -> bool:
        return self.starts >= self.limit

    @property
    def pause(self) -> float:
        """Seconds to wait before the next start. A process that keeps failing waits longer each time."""
        return min(self.starts - 1, MAX_PAUSE)

    def note_start(self) -> None:
        self.starts, self._started_at = self.starts + 1, time.monotonic()

    def note_progress(self) -> None:
        self.starts = 0

    def forgive(self) -> None:
        """Takes the last start back, because what ended it was no fault of the process."""
        self.starts = max(0, self.starts - 1)

    def note_exit(self, *, failed: bool) -> None:
        """For a parent that cannot see its child's work: a clean exit or a long life counts as progress."""
        if not failed or time.monotonic() - self._started_at > _QUICK_SECONDS:
            self.note_progress()
