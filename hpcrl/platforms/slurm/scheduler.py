"""Holds the scheduler that commands use for runs on Slurm."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from hpcrl.core.errors import RunError
from hpcrl.platforms.scheduler import AGAIN, RunState, Scheduler, Submission
from hpcrl.platforms.silence import is_silent
from hpcrl.platforms.slurm import calls, chain, commands, job_builders, submission
from hpcrl.platforms.slurm.ownership import JobOwners
from hpcrl.store.identity import Launch
from hpcrl.store.record import LIVE_STATES, Record, State
from hpcrl.store.rundir import RunDir
from hpcrl.store.searches import SearchDir


class _Question(NamedTuple):
    """A job to ask about. An answer is out of date once the run's generation or state has changed."""

    cluster: str | None
    job_id: str
    generation: int
    state: State

    @classmethod
    def of(cls, run: RunDir, record: Record) -> "_Question":
        return cls(run.identity().launch.cluster, record.job_ids[0], record.generation, record.state)


def _by_cluster(jobs: Iterable[tuple[str | None, str]]) -> dict[str | None, set[str]]:
    ids = defaultdict(set)
    for cluster, job_id in jobs:
        ids[cluster].add(job_id)
    return ids


def _ask(cluster: str | None, ids: set[str]) -> dict[str, commands.Job] | RunError:
    try:
        found = commands.jobs(sorted(ids), cluster)
        missing = ids - {job.id.partition("_")[0] for job in found} if len(ids) > 1 else set()
        found += [job for one in sorted(missing) for job in commands.jobs([one], cluster)]  # another user's?
    except RunError as error:
        return error
    return {job.id: job for job in found}


class Slurm(Scheduler):
    """Implements `Scheduler` for Slurm. One squeue call answers for all runs."""

    def __init__(self, seconds: float = 0.0) -> None:
        super().__init__(seconds)
        self._expiry = 0.0
        self._owners = JobOwners()
        self._asked: set[_Question] = set()
        self._cleaned: set[str] = set()  # ids of shared jobs
        self._answers: dict[str | None, dict[str, commands.Job] | RunError] = {}  # by cluster

    def submit(self, submissions: Sequence[Submission], *, is_sweep: bool) -> list[str]:
        return submission.submit(submissions, is_sweep=is_sweep)

    def dry_run(self, submissions: Sequence[Submission], *, is_sweep: bool) -> str:
        return submission.dry_run(submissions, is_sweep=is_sweep)

    def clean_up(self, run: RunDir) -> None:
        launch = run.identity().launch
        with contextlib.suppress(RunError):  # these jobs also end by themselves
            for job_id in filter(launch.owns, run.record().job_ids[:1]):
                chain.cancel_links(job_id, launch)
            if launch.is_elastic and commands.has_slurm():
                jobs = commands.jobs_named(job_builders.array_name(run), launch.cluster)
                own = [job.id for job in jobs if job.is_live and self._owners.belongs(job.id, run)]
                commands.cancel(own, cluster=launch.cluster)
            for job_id in set(run.record().job_ids[:1]) - self._cleaned if launch.packing else ():
                self._cleaned.add(job_id)
                self._cancel_requeued_script(job_id, run, launch)

    def _cancel_requeued_script(self, job_id: str, run: RunDir, launch: Launch) -> None:
        """Cancels the user's own job if it waits only to start the stopped sweep or search again."""
        name = launch.slurm and launch.slurm.directives.get("job-name")  # which such a job leaves in its runs
        if not (name and launch.packing) or job_id == launch.borrowed_job:
            return
        if launch.packing.is_search and not SearchDir(run.path.parent).is_stopped:
            return
        records = (one.record() for one in RunDir.within(run.path.parent))
        if any(record.state in LIVE_STATES and record.job_ids[:1] == [job_id] for record in records):
            return
        for job in commands.jobs([job_id], launch.cluster):
            if (
                job.id == job_id
                and job.is_live
                and job.state != "RUNNING"
                and self._owners.belongs(job_id, run)
            ):
                commands.cancel([job_id], cluster=launch.cluster)

    def refresh(self, runs: Sequence[RunDir]) -> None:
        """Calls squeue, unless the last answer is fresh and covers these runs."""
        records = [(run, run.record()) for run in runs]
        wanted = {_Question.of(run, one) for run, one in records if one.job_ids and one.state in LIVE_STATES}
        if time.monotonic() >= self._expiry or wanted - self._asked:
            ids = _by_cluster((one.cluster, one.job_id.partition("_")[0]) for one in wanted)
            self._answers = {cluster: _ask(cluster, its) for cluster, its in ids.items()}
            self._asked, self._expiry = wanted, time.monotonic() + self.seconds

    def state_of(self, run: RunDir, record: Record) -> RunState:
        question, job_id = _Question.of(run, record), record.job_ids[0]
        if question not in self._asked:  # the record changed after `refresh`
            return RunState(record.state, record.reason)
        answer = self._answers[question.cluster]
        if isinstance(answer, RunError):  # such as on a laptop that mounts the folder
            if record.state == "pending" or not is_silent(run, record):
                return RunState(record.state, record.reason)
            return RunState("pending", f"silent for minutes, and Slurm cannot be asked: {answer}")
        job = answer.get(job_id)
        if job and job.state == "RUNNING":
            if record.state == "pending":
                if run.identity().launch.packing:
                    return RunState("pending", f"starting, or waiting for its turn in job {job_id}")
                return RunState("pending", f"job {job_id} is starting or saving")
            if is_silent(run, record):
                with contextlib.suppress(RunError):
                    is_own = run.identity().launch.owns(job_id)
                    if is_own and self._owners.serves_another(job_id, question.cluster, run.path):
                        return RunState("stopped", f"job {job_id} serves another run directory")
                return RunState("running", f"job {job_id} runs, but its coordinator is silent", True)
            return RunState("running", record.reason)
        if job and job.state == "COMPLETING":  # as is a requeued job, for as long as its dead node holds it
            return RunState("pending", f"job {job_id} is ending", job_is_ending=True)
        if job and job.is_live:
            return RunState("pending", job.reason or job.state.lower())
        if job is None and record.state == "pending":
            return RunState(
                "stopped",
                f"job {job_id} left the queue without training; if it was not cancelled, see its log",
            )
        if job and job.state == "CANCELLED":
            return RunState("stopped", f"job {job_id} was cancelled")
        if job and job.site_cause:
            return RunState(
                "stopped", f"job {job_id} was ended by {job.site_cause}, and not requeued. {AGAIN}"
            )
        ending = f"ended as {job.state}" if job else "is gone"
        return RunState(
            "failed", f"Job {job_id} {ending} before the run had ended; see `hpcrl logs RUN job`. {AGAIN}"
        )

    def cancel(self, run: RunDir, record: Record) -> None:
        launch = run.identity().launch

        def cancel_own() -> None:
            jobs = filter(launch.owns, record.job_ids[:1])
            own = [job_id for job_id in jobs if self._owners.belongs(job_id, run)]
            for job_id in own:  # first, or the next link would start
                chain.cancel_links(job_id, launch)
            commands.cancel(own, cluster=launch.cluster)

        calls.until_answered(cancel_own)

    def holds_shared(self, launch: Launch) -> bool:
        assert launch.packing
        return any(job.is_live for job in commands.jobs_named(launch.packing.name, launch.cluster))

    def shared_serves_another(self, launch: Launch, folder: Path) -> bool:
        assert launch.packing
        jobs = [job for job in commands.jobs_named(launch.packing.name, launch.cluster) if job.is_live]
        return any(self._owners.serves_another(job.id, launch.cluster, folder) for job in jobs[:1])

    def cancel_shared(self, launch: Launch) -> None:
        assert launch.packing
        commands.cancel_named(launch.packing.name, cluster=launch.cluster)

    def holds_any(self, runs: Sequence[RunDir]) -> bool:
        owners: dict[tuple[str | None, str], RunDir] = {}
        for run in runs:
            launch = run.identity().launch
            for job_id in filter(launch.owns, run.record().job_ids):
                owners[launch.cluster, job_id] = run
        for cluster, ids in _by_cluster(owners).items():
            for job in commands.jobs(sorted(ids), cluster):
                # A run lists its collectors' array by the id that all its tasks share.
                owner = owners.get((cluster, job.id)) or owners.get((cluster, job.id.partition("_")[0]))
                if job.is_live and owner and self._owners.belongs(job.id, owner):
                    return True
        return False
