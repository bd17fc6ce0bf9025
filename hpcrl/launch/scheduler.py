"""What commands ask of a scheduler, from outside a run. `launch/base.py` is the coordinator's side."""

import importlib.metadata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from hpcrl.errors import InputError
from hpcrl.store.identity import SlurmOptions
from hpcrl.store.record import Record, State
from hpcrl.store.rundir import RunDir

if TYPE_CHECKING:
    from hpcrl.launch.request import Request

STALE_SECONDS = 180.0  # of a heartbeat; well above NFS's delay and the difference between two hosts' clocks
AGAIN = "Continue with `hpcrl resume`."

Wish = tuple["Request", SlurmOptions | None]


class Judgement(NamedTuple):
    state: State
    reason: str
    unresponsive: bool = False


class Scheduler(ABC):
    def __init__(self, seconds: float = 0.0) -> None:
        """An answer to `refresh` may serve for so many seconds."""
        self.seconds = seconds

    @abstractmethod
    def submit(self, wishes: Sequence[Wish], *, is_sweep: bool) -> list[str]:
        """Returns the job of each run. All are checked before any is written or queued."""

    @abstractmethod
    def dry_run(self, wishes: Sequence[Wish], *, is_sweep: bool) -> str:
        """What `submit` would hand to the scheduler."""

    @abstractmethod
    def refresh(self, runs: Sequence[RunDir]) -> None:
        """Asks about all of them, for `judge`. It comes before their records are read."""

    @abstractmethod
    def judge(self, run: RunDir, record: Record) -> Judgement:
        """The true state of a run whose record says that it is live."""

    @abstractmethod
    def cancel(self, run: RunDir, record: Record) -> None:
        """Ends the run's jobs at once."""

    @abstractmethod
    def holds_any(self, runs: Sequence[RunDir]) -> bool:
        """Whether anything of these runs, which have ended, still holds or awaits resources."""

    def tidy(self, run: RunDir) -> None:  # noqa: B027
        """Ends what may have outlived a run that has stopped."""

    def pass_on(self, run: RunDir, request: str, text: str) -> None:  # noqa: B027
        """Gives a request to a coordinator that may not see this copy of the run directory."""

    def fetch_logs(self, run: RunDir) -> None:  # noqa: B027
        """Into a copy of the run directory that the roles do not see."""


def scheduler_named(name: str, seconds: float = 0.0) -> Scheduler:
    if name == "slurm":
        from hpcrl.launch.slurm.scheduler import Slurm

        return Slurm(seconds)
    for entry in importlib.metadata.entry_points(group="hpcrl.schedulers", name=name):
        return entry.load()(seconds)
    raise InputError(f"No installed package offers the platform {name!r}. Install hpcrl again, with pip.")


def scheduler_name(run: RunDir, record: Record | None = None) -> str | None:
    """Of the scheduler on which the run was last started, if any."""
    if run.identity().launch.kubernetes:
        return "k8s"
    return "slurm" if (record or run.record()).job_ids else None


def scheduler_of(run: RunDir) -> Scheduler | None:
    name = scheduler_name(run)
    return scheduler_named(name) if name else None
