"""Finds the runs that a job is to train. The run directories are the queue, so it outlives any process."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from msgspec.structs import replace

from hpcrl.core.errors import InputError, Superseded
from hpcrl.core.processes import this_command
from hpcrl.core.retry import Retry
from hpcrl.search.supply import TrialSupply
from hpcrl.store.files import names_in
from hpcrl.store.identity import Launch
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import Owner, RunDir
from hpcrl.store.searches import SearchDir, has_identity

_VISIBLE_SECONDS = 150.0  # within which NFS shows the runs that were written for this job


class Assignment(NamedTuple):
    """Says where a job's runs are."""

    path: Path  # a run directory or, with `packing`, the folder of a sweep or a search
    packing: str | None = None  # the name of the jobs that share the folder's runs
    jobs: int = 1
    number: int | None = 0  # among the first jobs. None: a later job, which has only the runs that name it

    @classmethod
    def of(cls, run: RunDir, launch: Launch, jobs: int = 1) -> Self:
        """Returns the assignment of the first job of a run with this launch."""
        return cls(run.path.parent, launch.packing.name, jobs) if launch.packing else cls(run.path)

    def members(self) -> Iterator[tuple[RunDir, Launch]]:
        """Yields the runs of all jobs that share the packing, or else the one run."""
        paths = [self.path / name for name in sorted(names_in(self.path))] if self.packing else [self.path]
        for run in map(RunDir, paths):
            if has_identity(run) and self.includes(launch := run.identity().launch):
                yield run, launch

    def includes(self, launch: Launch) -> bool:
        return (launch.packing and launch.packing.name) == self.packing

    def bad_nodes(self) -> list[str]:
        """Returns the nodes that any of the runs, even one that has ended, has found to be bad."""
        return sorted({node for run, _ in self.members() for node in run.record().bad_nodes})

    def await_launch(self) -> Launch:
        """Returns the launch of one of the runs, which is that of all in what concerns the job."""
        for _ in Retry(0.5).attempts(_VISIBLE_SECONDS, longest_pause=5.0):
            if member := RunDir(self.path).patiently(lambda: next(self.members(), None)):
                return replace(member[1], folder=None)
            if not self.packing and has_identity(RunDir(self.path)):
                break
        raise InputError(
            f"{self.path} has no run for this job. Either its runs have moved to other jobs, or this node "
            "does not see the folder."
        )


class RunQueue:
    """The runs that wait for a slot of one job. A search's queue refills itself with new trials."""

    def __init__(self, assignment: Assignment, launch: Launch, job_id: str) -> None:
        """A search's new trials get the `launch`."""
        self._assignment = assignment
        self._job_id = job_id
        self._patiently = RunDir(assignment.path).patiently
        self.slots = launch.packing.runs_at_once if launch.packing else 1
        self.supply: TrialSupply | None = None
        if launch.packing and launch.packing.is_search:
            self.supply = TrialSupply(SearchDir(assignment.path), launch, job_id)
        self.waiting: list[RunDir] = []
        self._given_up: set[Path] = set()
        self.refresh()

    def _members(self) -> list[RunDir]:
        return self._patiently(lambda: [run for run, _ in self._assignment.members()])

    def refresh(self) -> None:
        """Lists the job's live runs anew. Call it only while no run has a slot."""
        self.waiting = list(filter(self.holds, self._members()))

    @property
    def is_empty(self) -> bool:
        return not self.waiting and (self.supply is None or self.supply.is_exhausted)

    def next_run(self) -> RunDir | None:
        while self.waiting:
            if self.holds(run := self.waiting.pop(0)):  # a command may have stopped or moved it
                return run
        return self.supply.next_run() if self.supply else None

    def give_up(self, run: RunDir) -> None:
        """Makes the job leave a run alone, although its record may say that it is live here."""
        self._given_up.add(run.path)

    def holds(self, run: RunDir) -> bool:
        """Says whether the run is live, and is this job's."""
        if run.path in self._given_up or not self._patiently(lambda: has_identity(run)):  # as after a purge
            return False
        record, launch = self._patiently(run.record), self._patiently(run.identity).launch
        if record.state not in LIVE_STATES or not self._assignment.includes(launch):
            return False
        if record.job_ids:
            return record.job_ids[0] == self._job_id
        if record.command or not self._job_id:
            return record.command == this_command()
        # A job may start before its id is written into the runs. Their positions then decide.
        position = launch.packing.position if launch.packing else 0
        return position % self._assignment.jobs == self._assignment.number

    def claim(self, run: RunDir) -> Owner:
        """Takes the run over in a new generation. Raises Superseded if it is no longer this job's."""
        generation = self._patiently(run.latest_generation)
        if not self.holds(run):
            raise Superseded
        try:
            owner = run.patiently(lambda: run.claim(after=generation))
        except InputError:  # a command has claimed it just now
            raise Superseded from None
        owner.fence.be_patient()
        owner.record.job_ids = [self._job_id] if self._job_id else []
        return owner

    def bad_nodes(self) -> list[str]:
        return self._patiently(self._assignment.bad_nodes)
