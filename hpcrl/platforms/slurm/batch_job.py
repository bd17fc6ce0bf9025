"""Holds the first process of a run's Slurm job."""

import contextlib
import logging
import os
import signal
import sys
import time
from pathlib import Path

from msgspec.structs import replace

from hpcrl.core.errors import HpcrlError, RunError
from hpcrl.core.processes import handling, log_to_output
from hpcrl.platforms.child_process import kill_leftovers
from hpcrl.platforms.coordinator_watchdog import CoordinatorWatchdog
from hpcrl.platforms.slurm import commands, job_builders
from hpcrl.platforms.slurm.collector_array import CollectorArray
from hpcrl.platforms.slurm.commands import Job
from hpcrl.platforms.slurm.launcher import SlurmLauncher
from hpcrl.runtime.coordinator.run_outcome import STOP_SIGNALS
from hpcrl.store.files import Superseded, await_path
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import Owner, RunDir

log = logging.getLogger("hpcrl.batch_job")

_ASKING_SECONDS = 20.0


class BatchJob(CoordinatorWatchdog):
    """The watchdog in a Slurm job. It also decides how the run continues when the job ends."""

    _save_at: float | None = None
    _margin: int | None = None

    def _launcher(self) -> SlurmLauncher:
        return SlurmLauncher(
            self._run, self._job_id, CollectorArray(self._run) if self._launch.is_elastic else None
        )

    def _is_time_up(self) -> bool:
        return bool(self._save_at and time.monotonic() > self._save_at and self._check_time())

    def supervise(self) -> None:
        """Keeps a coordinator alive until the run ends or is interrupted, then arranges what follows."""
        with handling(self._signals.append, *STOP_SIGNALS), contextlib.suppress(Superseded):
            record = self._run.record()
            if record.state not in LIVE_STATES or record.job_ids[:1] not in ([], [self._job_id]):
                log.info(
                    "The run is %s in job %s, so this job has nothing to do.", record.state, record.job_ids
                )
                return
            self._check_time()
            owner = self._supervise()
            kill_leftovers(owner.record)
            if owner.record.state in LIVE_STATES:
                self._on_interruption(owner)
            if owner.record.state not in LIVE_STATES:
                commands.cancel_named(job_builders.array_name(self._run))

    def _check_time(self) -> bool:
        """Says whether it is time to save before the wall limit, and sets the time of the next check.

        Slurm's own warning signal does not come in every kind of allocation.
        """
        job = self._job()
        left = job.seconds_left if job else None
        if job is None:
            self._save_at = time.monotonic() + _ASKING_SECONDS
            return False
        self._margin = self._margin or job_builders.warning_seconds(left)
        is_due = left is not None and left <= self._margin + 1
        self._save_at = None if left is None or is_due else time.monotonic() + left - self._margin
        return is_due

    def _job(self) -> Job | None:
        """Returns this job's entry in the queue, or None if Slurm does not answer or does not list it."""
        try:
            return commands.with_retries(lambda: commands.job(self._job_id), _ASKING_SECONDS)
        except RunError:
            return None

    def _on_interruption(self, owner: Owner) -> None:
        """Decides whether an interrupted run is requeued, continues in a new job, or stays stopped."""
        job, ended = self._job(), signal.SIGTERM in self._signals
        cause = _cause(job, ended)
        if job and job.restarts > commands.own_restarts():
            owner.set_state("pending", f"Slurm has requeued job {self._job_id}")
        elif "stop" in self._run.requests():
            owner.set_state("stopped", "stopped by hpcrl stop")
        elif job is None and ended:  # if it was cancelled, `status` will see that for itself
            owner.set_state("pending", f"Slurm is ending job {self._job_id}")
        elif cause is None:
            owner.set_state("stopped", f"job {self._job_id} was cancelled")
        elif self._launch.slurm is None:
            owner.set_state("stopped", f"allocation {self._job_id} ended: {cause}")
        else:
            owner.set_state("pending", f"continuing after {cause}")
            self._continue(owner, cause, may_requeue=not ended and job is not None and job.state == "RUNNING")

    def _continue(self, owner: Owner, cause: str, *, may_requeue: bool) -> None:
        """Requeues this job if that is allowed, or else submits a new job that starts after it."""
        options = self._launch.slurm
        assert options
        # Requeueing a job that is no longer RUNNING would bring a cancelled one back.
        if may_requeue and not options.directives.get("no-requeue"):
            try:
                commands.call("scontrol", "requeue", self._job_id)
                log.info("Requeued after %s.", cause)
                return
            except RunError as error:
                if signal.SIGTERM in self._signals:  # the requeue itself has ended scontrol
                    return
                log.info("Requeue is refused: %s", error)
        after = {**options.directives, "dependency": f"afterany:{self._job_id}", "begin": None, "hold": None}
        try:
            successor = job_builders.main_job(
                self._run, self._run.config(), replace(self._launch, slurm=replace(options, directives=after))
            )
            owner.record.job_ids[0] = successor.submit()
            owner.set_state("pending", f"continuing after {cause}")
            log.info("Job %s continues the run after %s.", owner.record.job_ids[0], cause)
        except HpcrlError as error:
            owner.set_state("failed", f"No job could follow {cause}. {error} Continue with `hpcrl resume`.")


def _cause(job: Job | None, ended: bool) -> str | None:
    """Returns why the cluster is ending the job, or None if a person has cancelled it."""
    if job and (job.preempted or job.state == "PREEMPTED"):
        return "preemption"
    if job and (job.reason == "TimeLimit" or job.state == "TIMEOUT"):
        return "the wall limit"
    if job and (job.reason == "NodeDown" or job.state == "NODE_FAIL"):
        return "a node's failure"
    return "the wall limit" if not ended and (job is None or job.state == "RUNNING") else None


def _main(*paths: str) -> None:
    """Runs the job of one run. In a sweep's job array, task i takes the run at `paths[i]`."""
    path = paths[int(os.environ["SLURM_ARRAY_TASK_ID"]) if len(paths) > 1 else 0]
    run = RunDir(await_path(Path(path, "run.json")).parent)
    log_to_output(run.log("job") if "SLURM_ARRAY_TASK_ID" in os.environ else None)
    BatchJob(run, commands.own_job_id() or "").supervise()


if __name__ == "__main__":
    _main(*sys.argv[1:])
