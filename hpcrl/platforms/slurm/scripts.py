"""Builds the script of any job that trains runs: the first ones, a successor, or a search's spare."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hpcrl.core.errors import InputError
from hpcrl.platforms.job.queue import Assignment
from hpcrl.platforms.slurm import job_builders
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.store.identity import Directives, Launch
from hpcrl.store.rundir import RunDir

# The kinds of job. A search's spare waits in the queue until another of its jobs ends, and takes its place.
FIRST, LATER, SPARE = "first", "later", "spare"


def shared_directives(jobs: Sequence[Script], folder: Path, name: str) -> Directives:
    """Returns the directives of a job that could stand in for any of the runs' own `jobs`."""
    return job_builders.for_any_of(jobs, folder) | {"job-name": name}


def first_job(assignment: Assignment, launch: Launch, bad_nodes: Sequence[str] = ()) -> Script:
    """Returns a job for the assignment. It excludes the `bad_nodes` if it can do without them."""
    if not launch.packing:
        run = RunDir(assignment.path)
        return job_builders.main_job(run, run.config(), launch, bad_nodes)
    if not launch.packing.directives:
        raise InputError("The partition has no job that hpcrl would ask for to train so many runs at once.")
    options = f"--packing={assignment.packing}", f"--jobs={assignment.jobs}"
    directives = job_builders.avoiding(bad_nodes, launch.packing.directives)
    return job_builders.training_job(directives, launch, assignment.path, *options)


def following(job: Script, after: Sequence[str], kind: str = LATER) -> Script:
    """Returns a job like the given one, which starts when any of the jobs in `after` has ended."""
    dependency = "?".join(f"afterany:{job_id}" for job_id in after) or None
    directives = job.directives | {"dependency": dependency, "begin": None, "hold": None}
    return replace(job, directives=directives, command=[*job.command, f"--kind={kind}"])
