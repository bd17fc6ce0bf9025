"""The Launcher interface: all that a coordinator asks of the platform that it runs on."""

import signal
from abc import ABC, abstractmethod

from hpcrl.config import Config
from hpcrl.placement import Plan, Unit
from hpcrl.store.record import Record, State


class Handle:
    """One attempt of a unit. Neither method may block. This base class has no process of its own."""

    def __init__(self, *, is_external: bool = False) -> None:
        # Whether someone else starts the unit's processes, at any time, and numbers their attempts.
        self.is_external = is_external
        # Why the platform has yet to start it. Its time for starting does not run meanwhile.
        self.pending_reason: str | None = None
        self.ending: str | None = None

    def poll(self) -> str | None:
        """Returns how it ended, as in "exited with status 1", or None while it lasts."""
        return self.ending

    def kill(self) -> None:
        self.ending = "was dismissed"


class Launcher(ABC):
    @abstractmethod
    def plan(self, config: Config) -> Plan:
        """Places the roles on the nodes at hand."""

    @abstractmethod
    def start(self, unit: Unit, generation: int, attempt: int) -> Handle: ...

    def clear(self, earlier: Record) -> None:
        """Ends whatever an earlier coordinator left running."""

    def close(self, *, run_goes_on: bool) -> None:
        """Returns once all that was killed is gone. If the run goes on, elastic collectors stay for it."""

    def release(self, unit: Unit) -> None:
        """Gives up what a unit that has left the plan holds beyond its processes."""

    def job_ids(self) -> list[str]:
        return []

    def is_ending(self) -> bool:
        """Says whether the scheduler is taking the nodes back."""
        return False

    def interruption(self, cause: signal.Signals | None) -> tuple[State, str]:
        """Returns the state and reason of a run that a signal, or else the scheduler, interrupts."""
        return "stopped", f"interrupted by {cause.name if cause else 'the scheduler'}"
