"""Holds the first process of a Slurm job that several runs share."""

import contextlib
import logging
import os
import signal
import sys
from pathlib import Path

from hpcrl.core.errors import HpcrlError, RunError, Superseded
from hpcrl.core.failures import PATIENCE
from hpcrl.core.processes import log_to_output
from hpcrl.platforms.scheduler import AGAIN
from hpcrl.platforms.shared_job import Share, SharedJob
from hpcrl.platforms.slurm import calls, commands, job_end, shared_scripts
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.store.record import LIVE_STATES, State
from hpcrl.store.rundir import RunDir

log = logging.getLogger("hpcrl.batch_job")


class SharedBatchJob(SharedJob):
    """A shared job on Slurm, which is requeued with its runs. A search's spare also replaces lost jobs."""

    def __init__(self, share: Share, job_id: str, *, is_spare: bool) -> None:
        super().__init__(share, job_id)
        self._wall_limit = job_end.WallLimit(job_id)
        self._wall_limit.check()
        self._must_refill = is_spare and not commands.own_restarts()

    def _is_time_up(self) -> bool:
        return self._wall_limit.is_near()

    def _is_ending(self) -> bool:
        return job_end.is_ending(self._job_id)

    def _script(self, after: list[str], *, is_spare: bool = False) -> Script:
        return shared_scripts.later_job(self._launch, self._share, after, is_spare=is_spare)

    def _live_jobs(self) -> list[commands.Job]:
        found = calls.until_answered(lambda: commands.jobs_named(self._share.name), job_end.AGAIN_SECONDS)
        return [job for job in found if job.is_live and job.state != "COMPLETING"]

    def _on_start(self) -> None:
        """Replaces the lost jobs and the spare, but only once a run has started, or a crash could loop."""
        if not self._must_refill:
            return
        self._must_refill = False
        try:
            jobs = [job.id for job in self._live_jobs()]
            jobs += [
                self._script([]).submit(job_end.AGAIN_SECONDS) for _ in range(self._share.jobs - len(jobs))
            ]
            self._script(jobs, is_spare=True).submit(job_end.AGAIN_SECONDS)
        except RunError as error:
            log.warning("The search goes on with the jobs that it has. %s", error)

    def _finish(self) -> None:
        if self._signals and (self._waiting or not self._is_done):
            self._on_interruption()
        if self._supply:
            self._supply.update_best()
            if self._supply.is_exhausted:
                with contextlib.suppress(RunError):  # they would find nothing to do, and end
                    self._cancel_idle_jobs()

    def _cancel_idle_jobs(self) -> None:
        """Cancels the search's queued jobs that no live run waits for, such as the spare."""
        queued = [job.id for job in self._live_jobs() if job.state == "PENDING" and job.id != self._job_id]
        records = [run.record() for run in RunDir.within(self._share.folder)] if queued else []
        needed = [record.job_ids[:1] for record in records if record.state in LIVE_STATES]
        if [] not in needed:  # else a command has yet to say which job has that run
            commands.cancel([job for job in queued if [job] not in needed], "--state=PENDING")

    def _on_interruption(self) -> None:
        owners = self._set_state(self._waiting, "pending", f"job {self._job_id} is ending")
        try:
            state, reason, job_id = calls.until_answered(self._decide, PATIENCE)
        except HpcrlError as error:
            state, reason, job_id = (
                "stopped",
                f"no job could follow job {self._job_id}. {error} {AGAIN}",
                self._job_id,
            )
        for owner in [one for one in owners if one.record.state in LIVE_STATES]:
            owner.record.job_ids = [job_id]
            with contextlib.suppress(Superseded):
                owner.set_state(state, reason)

    def _decide(self) -> tuple[State, str, str]:
        """Returns the state of the interrupted runs, its reason, and the job in which they go on."""
        own, options = self._job_id, self._launch.slurm
        assert options
        job, was_terminated = commands.job(own), signal.SIGTERM in self._signals
        if job and job.restarts > commands.own_restarts():
            return "pending", f"Slurm has requeued job {own}", own
        if job is None and was_terminated:  # if it was cancelled, `status` will see that for itself
            return "pending", f"Slurm is ending job {own}", own
        if not (cause := job_end.cause_of_end(job, was_terminated)):
            return "stopped", f"job {own} was cancelled", own
        # Requeueing a job that is no longer RUNNING would bring a cancelled one back.
        if was_terminated or job is None or job.state != "RUNNING" or not job_end.requeue(own, options):
            own = job_end.submit_successor(self._script([own]), lambda: None)
        log.info("Job %s continues after %s.", own, cause)
        return "pending", f"continuing after {cause}", own

    def stand_by_if_needless(self) -> bool:
        """Queues the spare anew if no job is missing, as when one has handed over to a successor."""
        if not self._must_refill:
            return False
        others = [job.id for job in self._live_jobs() if job.id != self._job_id]
        if is_needless := len(others) >= self._share.jobs:
            self._script(others, is_spare=True).submit()
        return is_needless


def _main(folder: str, name: str, jobs: str, kind: str) -> None:
    log_to_output(None)
    index = int(os.environ["SLURM_ARRAY_TASK_ID"]) if kind == shared_scripts.FIRST else None
    try:
        share = Share(Path(folder), name, int(jobs), index)
        job = SharedBatchJob(share, commands.own_job_id() or "", is_spare=kind == shared_scripts.SPARE)
        if not job.stand_by_if_needless():
            job.serve()
    except HpcrlError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
