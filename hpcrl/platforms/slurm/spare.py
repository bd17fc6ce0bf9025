"""Keeps a search's number of jobs up. Its spare job starts when another has ended, and replaces the lost."""

import logging

from hpcrl.core.errors import RunError
from hpcrl.platforms.job.queue import Assignment
from hpcrl.platforms.slurm import calls, commands, job_end, scripts
from hpcrl.store.identity import Launch
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import RunDir

log = logging.getLogger("hpcrl.batch_job")


def _live_jobs(assignment: Assignment) -> list[commands.Job]:
    found = calls.until_answered(lambda: commands.jobs_named(str(assignment.packing)), job_end.AGAIN_SECONDS)
    return [job for job in found if job.is_live and job.state != "COMPLETING"]


class Spare:
    """The duties of a spare that has just left the queue."""

    def __init__(self, assignment: Assignment, launch: Launch, job_id: str) -> None:
        self._assignment = assignment
        self._job_id = job_id
        self._job = scripts.first_job(assignment, launch, assignment.bad_nodes())

    def stand_by_if_needless(self) -> bool:
        """Queues another spare and returns True if no job is missing, as when one has got a successor."""
        others = [job.id for job in _live_jobs(self._assignment) if job.id != self._job_id]
        if is_needless := len(others) >= self._assignment.jobs:
            scripts.following(self._job, others, scripts.SPARE).submit()
        return is_needless

    def replace_lost_jobs(self) -> None:
        """Queues as many jobs as are missing beside this one, and the next spare."""
        try:
            jobs = [job.id for job in _live_jobs(self._assignment)]
            for _ in range(self._assignment.jobs - len(jobs)):
                jobs.append(scripts.following(self._job, []).submit(job_end.AGAIN_SECONDS))
            scripts.following(self._job, jobs, scripts.SPARE).submit(job_end.AGAIN_SECONDS)
        except RunError as error:
            log.warning("The search goes on with the jobs that it has. %s", error)


def cancel_idle_jobs(assignment: Assignment, own_id: str) -> None:
    """Cancels a finished search's queued jobs that no live run waits for, such as the spare."""
    queued = [job.id for job in _live_jobs(assignment) if job.state == "PENDING" and job.id != own_id]
    records = [run.record() for run in RunDir.within(assignment.path)] if queued else []
    needed = [record.job_ids[:1] for record in records if record.state in LIVE_STATES]
    if [] not in needed:  # else a command has yet to say which job has that run
        commands.cancel([job for job in queued if [job] not in needed], "--state=PENDING")
