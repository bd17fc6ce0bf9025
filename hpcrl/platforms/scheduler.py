"""Holds the `Scheduler` interface, with which commands submit, look up and cancel a run's jobs."""

import importlib.metadata
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.store.identity import Launch, Site, Sizes, SlurmOptions
from hpcrl.store.record import Record, State
from hpcrl.store.rundir import Owner, RunDir

AGAIN = "Continue with `hpcrl resume`."


class Submission(Protocol):
    """A run to queue. `hpcrl.client.request.Request` implements it, and describes the methods."""

    run: RunDir
    config: Config
    cwd: str
    site: Site
    slurm: SlurmOptions
    check: bool
    runs_per_job: int
    starts_trials: bool

    def checked(self, *, set_up: bool = False) -> AbstractContextManager[tuple[Path, Sizes]]: ...

    def claimed(
        self, code: Path, launch: Launch, reason: str, run_id: str | None = None
    ) -> AbstractContextManager[Owner]: ...

    def copied_to(self, folder: Path) -> "Submission": ...


class RunState(NamedTuple):
    """A run's true state and the reason for it. `unresponsive` marks a paused or hanging coordinator."""

    state: State
    reason: str
    unresponsive: bool = False
    job_is_ending: bool = False  # the job is leaving its nodes, and may or may not be requeued


class Scheduler(ABC):
    """The part of a platform that commands use from outside a run."""

    def __init__(self, seconds: float = 0.0) -> None:
        """Takes the number of seconds for which `refresh` may reuse an answer."""
        self.seconds = seconds

    @abstractmethod
    def submit(self, submissions: Sequence[Submission], *, is_sweep: bool) -> list[str]:
        """Queues the runs and returns their job ids. All are checked before any is written or queued."""

    @abstractmethod
    def dry_run(self, submissions: Sequence[Submission], *, is_sweep: bool) -> str:
        """Returns the text that `submit` would hand to the scheduler."""

    @abstractmethod
    def refresh(self, runs: Sequence[RunDir]) -> None:
        """Asks the scheduler about the runs. Call it before reading the records that go to `state_of`."""

    @abstractmethod
    def state_of(self, run: RunDir, record: Record) -> RunState:
        """Returns the true state of a run whose record says that it is pending or running."""

    @abstractmethod
    def cancel(self, run: RunDir, record: Record) -> None:
        """Ends the run's own jobs at once, but none that it shares."""

    @abstractmethod
    def holds_any(self, runs: Sequence[RunDir]) -> bool:
        """Says whether any own job of these ended runs still holds resources or waits for them."""

    @abstractmethod
    def holds_shared(self, launch: Launch) -> bool:
        """Says whether any shared job of the launch's packing holds resources or waits for them."""

    @abstractmethod
    def cancel_shared(self, launch: Launch) -> None:
        """Ends all shared jobs of the launch's packing."""

    def shared_serves_another(self, launch: Launch, folder: Path) -> bool:
        """Says whether the launch's shared jobs can be shown to train the runs of another folder."""
        return False

    def clean_up(self, run: RunDir) -> None:
        """Ends what may have outlived a run that has stopped."""

    def send_request(self, run: RunDir, request: str, text: str) -> None:
        """Sends a request to a coordinator that may not see this copy of the run directory."""

    def fetch_logs(self, run: RunDir) -> None:
        """Downloads the logs, if this copy of the run directory is not the one that the roles write to."""


def scheduler_named(name: str, seconds: float = 0.0) -> Scheduler:
    """Creates the named scheduler. All but Slurm's are found through `hpcrl.schedulers` entry points."""
    if name == "slurm":
        return pkgutil.resolve_name("hpcrl.platforms.slurm.scheduler:Slurm")(seconds)
    for entry in importlib.metadata.entry_points(group="hpcrl.schedulers", name=name):
        return entry.load()(seconds)
    known = ["slurm", *importlib.metadata.entry_points(group="hpcrl.schedulers").names]
    raise InputError(
        f"No installed package offers the platform {name!r}. Choose one of: {', '.join(sorted(known))}. "
        "If it is missing there, install its package again, with pip."
    )


def scheduler_name(run: RunDir, record: Record | None = None) -> str | None:
    """Returns the name of the scheduler on which the run was last started, or None if it had none.

    A copy has none, so no command looks up or cancels the original's jobs for it.
    """
    if run.original():
        return None
    if (platform := run.identity().launch.platform) not in (None, "slurm"):
        return platform
    return "slurm" if (record or run.record()).job_ids else None  # also in an interactive allocation


def scheduler_of(run: RunDir) -> Scheduler | None:
    name = scheduler_name(run)
    return scheduler_named(name) if name else None
