"""What a coordinator asks of the platform that it runs on."""

import signal
from abc import ABC, abstractmethod
from typing import Protocol

from hpcrl.config import Config
from hpcrl.placement import Plan, Unit
from hpcrl.store.record import Record, State


class Handle(Protocol):
    """One attempt of a unit. Neither method may block."""

    awaited: bool  # someone else starts its processes, at any time, and numbers their attempts
    hindrance: (
        str | None
    )  # why the platform has yet to start it. Its time for starting does not run meanwhile.

    def poll(self) -> str | None:
        """How it ended, as in "exited with status 1", or None while it lasts."""

    def kill(self) -> None: ...


class Awaited:
    """A unit that a person starts."""

    awaited = True
    hindrance: str | None = None
    _ending: str | None = None

    def poll(self) -> str | None:
        return self._ending

    def kill(self) -> None:
        self._ending = "was dismissed"


class Launcher(ABC):
    @abstractmethod
    def plan(self, config: Config) -> Plan:
        """For the nodes at hand."""

    @abstractmethod
    def clear(self, earlier: Record) -> None:
        """Ends whatever an earlier coordinator left running."""

    @abstractmethod
    def start(self, unit: Unit, epoch: int, attempt: int) -> Handle: ...

    @abstractmethod
    def close(self, *, run_goes_on: bool) -> None:
        """Returns once all that was killed is gone. If the run goes on, elastic collectors stay for it."""

    def release(self, unit: Unit) -> None:  # noqa: B027
        """Gives up what the unit holds beyond its processes: it has left the plan."""

    def job_ids(self) -> list[str]:
        return []

    def is_ending(self) -> bool:
        """Whether the scheduler is taking the nodes back."""
        return False

    def interruption(self, cause: signal.Signals | None) -> tuple[State, str]:
        """The state and reason of a run that a signal, or else the scheduler, interrupts."""
        return "stopped", f"interrupted by {cause.name if cause else 'the scheduler'}"
