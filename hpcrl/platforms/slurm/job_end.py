"""Holds what a job's first process does about the job's end: see it coming, find its cause, and go on."""

import logging
import time
from collections.abc import Callable

from hpcrl.core.errors import RunError
from hpcrl.core.failures import PATIENCE
from hpcrl.core.retry import Retry
from hpcrl.platforms.slurm import calls, commands, job_builders
from hpcrl.platforms.slurm.calls import LimitReached, NoAnswer
from hpcrl.platforms.slurm.commands import Job
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.store.identity import SlurmOptions

log = logging.getLogger("hpcrl.batch_job")

AGAIN_SECONDS = 20.0
_BRIEF_SECONDS = 5.0  # for a question that holds up the caller's loop


class WallLimit:
    """Says when to save before a job's wall limit.

    Slurm's own warning signal does not come in every kind of allocation, nor from a busy controller.
    """

    def __init__(self, job_id: str) -> None:
        self._job_id = job_id
        self._save_at: float | None = None
        self._margin: int | None = None

    def is_near(self) -> bool:
        """Returns True once. It asks Slurm only when the time has come, as the limit may have been raised."""
        return bool(self._save_at and time.monotonic() > self._save_at and self.check())

    def check(self) -> bool:
        """Says whether it is time to save, and sets the time of the next check."""
        try:
            job = commands.job(self._job_id, seconds=_BRIEF_SECONDS)
        except RunError:
            job = None
        if job is None:  # then the limit that Slurm last gave holds
            is_due = self._margin is not None
            self._save_at = None if is_due else time.monotonic() + AGAIN_SECONDS
            return is_due
        left = job.seconds_left
        self._margin = self._margin or job_builders.warning_seconds(left)
        is_due = left is not None and left <= self._margin + 1
        self._save_at = None if left is None or is_due else time.monotonic() + left - self._margin
        return is_due


def is_ending(job_id: str) -> bool:
    """Returns whether Slurm is known to be taking the job's nodes back."""
    try:
        job = commands.job(job_id, seconds=_BRIEF_SECONDS)
    except RunError:
        return False
    return job is None or job.state != "RUNNING" or job.preempted


def cause_of_end(job: Job | None, was_terminated: bool) -> str | None:
    """Returns why the cluster is ending the job, or None if a person has cancelled it."""
    if job and job.site_cause:
        return job.site_cause
    return "the wall limit" if not was_terminated and (job is None or job.state == "RUNNING") else None


def requeue(job_id: str, options: SlurmOptions) -> bool:
    """Requeues the job if its directives and the site allow it. Returns whether it did."""
    if options.directives.get("no-requeue"):
        return False
    try:
        calls.run("scontrol", "requeue", job_id)
    except NoAnswer:
        raise
    except RunError as error:
        log.info("Requeue is refused: %s", error)
        return False
    return True


def exclude_from(job_id: str, nodes: str) -> None:
    """Keeps a queued job off the nodes, if the site allows that."""
    try:
        calls.run("scontrol", "update", f"JobId={job_id}", f"ExcNodeList={nodes}")
    except NoAnswer:
        raise
    except RunError as error:
        log.warning("Job %s may get a bad node again. %s", job_id, error)


def submit_successor(script: Script, make_room: Callable[[], None]) -> str:
    """Submits the script and returns the job's id. `make_room` is called if the queue's limit is reached."""
    for _ in Retry(1.0).attempts(AGAIN_SECONDS):
        try:
            return script.submit(PATIENCE)
        except LimitReached as error:
            refusal = error
            make_room()
    raise refusal
