"""Defines `Allocation`, which is all that a job needs from its platform."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hpcrl.placement import Share
from hpcrl.platforms.scheduler import AGAIN
from hpcrl.runtime.coordinator.launcher import Launcher
from hpcrl.store.record import State
from hpcrl.store.rundir import RunDir

BEFORE_ITS_TURN = f"interrupted before its turn. {AGAIN}"


class Interruption(NamedTuple):
    """What a job knows when it has had to stop with work left. All its runs have saved."""

    signals: Sequence[signal.Signals]  # empty if a coordinator stopped first, as it does to leave a bad node
    bad_nodes: Sequence[str]
    note: Callable[[str], None]  # records an incident in the runs that are left


class Sequel(NamedTuple):
    """What follows an interruption, for each run that was left."""

    state: State
    reason: str
    job_id: str  # in which a pending run goes on


class Allocation(ABC):
    """The resources that one job holds, and the platform's part in its start and its end."""

    def __init__(self, job_id: str) -> None:
        self.job_id = job_id  # empty without a scheduler

    @staticmethod
    @abstractmethod
    def launcher(run: RunDir, job_id: str, share: Share) -> Launcher:
        """Creates a run's launcher. This is called in the coordinator's own process."""

    @abstractmethod
    def after_interruption(self, interruption: Interruption) -> Sequel:
        """Decides whether the job's work goes on, and arranges that. An HpcrlError stops the runs."""

    def is_time_up(self) -> bool:
        """Says, once, that the job's time limit is so near that its runs must save and stop."""
        return False

    def on_start(self, run: RunDir) -> None:
        """Is called before a run takes a slot."""

    def on_end(self, run: RunDir) -> None:
        """Frees what the platform still holds for a run that has ended, or whose directory is gone."""

    def close(self, *, goes_on: bool, is_search_over: bool) -> None:
        """Is called last. With `goes_on`, the job's work continues in this job or in another."""
