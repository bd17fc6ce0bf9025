"""A platform that a package of its own could add: each job is a process in the background."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil

from hpcrl.platforms.job.allocation import Allocation, Sequel
from hpcrl.platforms.job.job import Job
from hpcrl.platforms.job.queue import Assignment, RunQueue
from hpcrl.platforms.local_launcher import LocalLauncher
from hpcrl.platforms.scheduler import RunState, Scheduler
from hpcrl.store.identity import Launch


def queue_job(path):
    """The job waits for its input to end, so that its id can be written into the run first."""
    command = [sys.executable, __file__, str(path)]
    quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **quiet)


def is_alive(job_id):
    with contextlib.suppress(psutil.Error):
        return psutil.Process(int(job_id)).status() != psutil.STATUS_ZOMBIE
    return False


class Background(Scheduler):
    def submit(self, submissions, *, is_sweep):
        job_ids = []
        for request in submissions:
            launch = Launch(cwd=request.cwd, platform="background")
            with request.checked() as (code, _), request.claimed(code, launch, "queued") as owner:
                job = queue_job(request.run.path)
                job_ids.append(str(job.pid))
                owner.record.job_ids = job_ids[-1:]
                owner.save_record()
            job.stdin.close()
        return job_ids

    def dry_run(self, submissions, *, is_sweep):
        return f"{len(submissions)} process(es)\n"

    def refresh(self, runs):
        pass

    def state_of(self, run, record):
        return (
            RunState(record.state, record.reason) if is_alive(record.job_ids[0]) else RunState("failed", "")
        )

    def cancel(self, run, record):
        psutil.Process(int(record.job_ids[0])).terminate()

    def holds_any(self, runs):
        return any(is_alive(run.record().job_ids[0]) for run in runs)

    def holds_shared(self, launch):
        return False

    def cancel_shared(self, launch):
        pass


class BackgroundLauncher(LocalLauncher):
    def interruption(self, cause):
        return "pending", "interrupted"

    def job_ids(self):
        return [str(os.getppid())]


class BackgroundJob(Allocation):
    @staticmethod
    def launcher(run, job_id, share):
        return BackgroundLauncher(run, run.identity().launch, share)

    def after_interruption(self, interruption):
        self.successor = queue_job(sys.argv[1])
        return Sequel("pending", "continuing", str(self.successor.pid))


def main():
    sys.stdin.read()
    assignment, job_id = Assignment(Path(sys.argv[1])), str(os.getpid())
    Job(RunQueue(assignment, assignment.await_launch(), job_id), BackgroundJob(job_id)).serve()


if __name__ == "__main__":
    import toy_platform

    toy_platform.main()
