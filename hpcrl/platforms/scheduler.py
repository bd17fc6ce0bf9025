"""The Scheduler interface: what commands ask of a platform, from outside a run."""

import importlib.metadata
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.store.identity import Launch, Site, SlurmOptions
from hpcrl.store.record import Record, State
from hpcrl.store.rundir import Owner, RunDir

STALE_SECONDS = 180.0  # of a heartbeat; well above NFS's delay and the difference between two hosts' clocks
AGAIN = "Continue with `hpcrl resume`."


class Submission(Protocol):
    """A run to queue. `hpcrl.client.request.Request` implements it, and describes the methods."""

    run: RunDir
    config: Config
    cwd: str
    site: Site
    slurm: SlurmOptions

    def checked(self, *, set_up: bool = False) -> AbstractContextManager[tuple[Path, int]]: ...

    def claimed(
        self, code: Path, launch: Launch, reason: str, run_id: str | None = None
    ) -> AbstractContextManager[Owner]: ...

    def copied_to(self, folder: Path) -> "Submission": ...


class RunState(NamedTuple):
    state: State
    reason: str
    unresponsive: bool = False


class Scheduler(ABC):
    def __init__(self, seconds: float = 0.0) -> None:
        """An answer to `refresh` may serve for so many seconds."""
        self.seconds = seconds

    @abstractmethod
    def submit(self, submissions: Sequence[Submission], *, is_sweep: bool) -> list[str]:
        """Returns the job of each run. All are checked before any is written or queued."""

    @abstractmethod
    def dry_run(self, submissions: Sequence[Submission], *, is_sweep: bool) -> str:
        """What `submit` would hand to the scheduler."""

    @abstractmethod
    def refresh(self, runs: Sequence[RunDir]) -> None:
        """Asks about all of them, for `judge`. It comes before their records are read."""

    @abstractmethod
    def state_of(self, run: RunDir, record: Record) -> RunState:
        """The true state of a run whose record says that it is live."""

    @abstractmethod
    def cancel(self, run: RunDir, record: Record) -> None:
        """Ends the run's jobs at once."""

    @abstractmethod
    def holds_any(self, runs: Sequence[RunDir]) -> bool:
        """Whether anything of these runs, which have ended, still holds or awaits resources."""

    def tidy(self, run: RunDir) -> None:
        """Ends what may have outlived a run that has stopped."""

    def pass_on(self, run: RunDir, request: str, text: str) -> None:
        """Gives a request to a coordinator that may not see this copy of the run directory."""

    def fetch_logs(self, run: RunDir) -> None:
        """Into a copy of the run directory that the roles do not see."""


def scheduler_named(name: str, seconds: float = 0.0) -> Scheduler:
    if name == "slurm":
        return pkgutil.resolve_name("hpcrl.platforms.slurm.scheduler:Slurm")(seconds)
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
