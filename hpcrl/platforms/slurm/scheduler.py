"""Holds the scheduler that commands use for runs on Slurm."""

import time
from collections.abc import Sequence

from hpcrl.core.errors import RunError
from hpcrl.platforms.scheduler import AGAIN, STALE_SECONDS, RunState, Scheduler, Submission
from hpcrl.platforms.slurm import commands, job_builders, submission
from hpcrl.store.record import LIVE_STATES, Record, State
from hpcrl.store.rundir import RunDir


class Slurm(Scheduler):
    """Implements `Scheduler` for Slurm. One squeue call answers for all runs."""

    def __init__(self, seconds: float = 0.0) -> None:
        super().__init__(seconds)
        self._expiry = 0.0
        self._asked: set[tuple[str, int, State]] = set()
        self._answer: dict[str, commands.Job] | RunError = {}

    def submit(self, submissions: Sequence[Submission], *, is_sweep: bool) -> list[str]:
        return submission.submit(submissions, is_sweep=is_sweep)

    def dry_run(self, submissions: Sequence[Submission], *, is_sweep: bool) -> str:
        return submission.dry_run(submissions, is_sweep=is_sweep)

    def clean_up(self, run: RunDir) -> None:
        if run.identity().launch.is_elastic and commands.has_slurm():
            commands.cancel_named(job_builders.array_name(run))

    def refresh(self, runs: Sequence[RunDir]) -> None:
        self._ask([run.record() for run in runs])

    def _ask(self, records: Sequence[Record]) -> None:
        """Calls squeue, unless the last answer is fresh and covers these jobs, generations and states."""
        wanted = {
            (one.job_ids[0], one.generation, one.state)
            for one in records
            if one.job_ids and one.state in LIVE_STATES
        }
        if time.monotonic() >= self._expiry or wanted - self._asked:
            try:
                self._answer = {
                    job.id: job for job in commands.jobs(sorted({one[0].partition("_")[0] for one in wanted}))
                }
            except RunError as error:
                self._answer = error
            self._asked, self._expiry = wanted, time.monotonic() + self.seconds

    def state_of(self, run: RunDir, record: Record) -> RunState:
        job_id = record.job_ids[0]
        if (job_id, record.generation, record.state) not in self._asked:  # the record changed after `refresh`
            return RunState(record.state, record.reason)
        if isinstance(self._answer, RunError):  # such as on a laptop that mounts the folder
            if record.state == "pending" or record.silence < STALE_SECONDS:
                return RunState(record.state, record.reason)
            return RunState(
                "pending", f"silent for {record.silence:,.0f} s, and Slurm cannot be asked: {self._answer}"
            )
        job = self._answer.get(job_id)
        if job and job.state == "RUNNING":
            if record.state == "pending":
                return RunState("pending", f"job {job_id} is starting or saving")
            if record.silence > STALE_SECONDS:
                return RunState("running", f"job {job_id} runs, but its coordinator is silent", True)
            return RunState("running", record.reason)
        if job and job.state == "COMPLETING":
            return RunState(record.state, f"job {job_id} is ending")
        if job and job.is_live:
            return RunState("pending", job.reason or job.state.lower())
        if job is None and record.state == "pending":
            return RunState(
                "stopped",
                f"job {job_id} left the queue without training; if it was not cancelled, see its log",
            )
        if job and job.state == "CANCELLED":
            return RunState("stopped", f"job {job_id} was cancelled")
        ending = f"ended as {job.state}" if job else "is gone"
        return RunState(
            "failed", f"Job {job_id} {ending} before the run had ended; see `hpcrl logs RUN job`. {AGAIN}"
        )

    def cancel(self, run: RunDir, record: Record) -> None:
        if run.identity().launch.slurm:  # an interactive allocation is the user's to end
            commands.cancel(record.job_ids[:1])

    def holds_any(self, runs: Sequence[RunDir]) -> bool:
        jobs = [job for run in runs if run.identity().launch.slurm for job in run.record().job_ids]
        return any(job.is_live for job in commands.jobs(jobs))
