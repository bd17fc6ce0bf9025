"""The entry point of every Slurm job that trains runs. `scripts` writes its arguments."""

import argparse
import logging
import os
import sys
from pathlib import Path

from hpcrl.core.errors import HpcrlError
from hpcrl.core.processes import log_to_output
from hpcrl.platforms.job.job import Job
from hpcrl.platforms.job.queue import Assignment, RunQueue
from hpcrl.platforms.slurm import commands, scripts
from hpcrl.platforms.slurm.allocation import SlurmAllocation
from hpcrl.platforms.slurm.spare import Spare
from hpcrl.store.rundir import RunDir

log = logging.getLogger("hpcrl.batch_job")


def _serve(assignment: Assignment, kind: str) -> None:
    launch, job_id = assignment.await_launch(), commands.own_job_id() or ""
    has_own_log = not assignment.packing and "SLURM_ARRAY_TASK_ID" in os.environ
    log_to_output(RunDir(assignment.path).log("job") if has_own_log else None)
    spare = (
        Spare(assignment, launch, job_id) if kind == scripts.SPARE and not commands.own_restarts() else None
    )
    if spare and spare.stand_by_if_needless():
        return
    queue = RunQueue(assignment, launch, job_id)
    if queue.is_empty:
        log.info("No live run waits for job %s, so this job has nothing to do.", job_id)
    Job(queue, SlurmAllocation(job_id, assignment, launch, spare)).serve()


def _main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "paths", nargs="+", type=Path, help="Of several, each task of an array takes its own."
    )
    parser.add_argument("--packing")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--kind", default=scripts.FIRST)
    given = parser.parse_args()
    task = int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))
    path = given.paths[task if given.paths[1:] else 0]
    number = task % given.jobs if given.kind == scripts.FIRST else None
    try:
        _serve(Assignment(path, given.packing, given.jobs, number), given.kind)
    except HpcrlError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main()
