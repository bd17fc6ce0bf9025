"""Builds the scripts of Slurm jobs that several runs share."""

from collections.abc import Sequence

from hpcrl.platforms.child_process import python_module
from hpcrl.platforms.shared_job import Share
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.store.identity import Directives, Launch

# The kinds of job. A search's spare waits in the queue until another of its jobs ends, and takes its place.
FIRST, LATER, SPARE = "first", "later", "spare"
_MODULE = "hpcrl.platforms.slurm.shared_batch_job"


def first_jobs(launch: Launch, share: Share, at_a_time: int | None, after: str | None) -> Script:
    """Returns a job array with a task for each of the jobs that a command queues."""
    changes: Directives = {"array": f"0-{share.jobs - 1}" + (f"%{at_a_time}" if at_a_time else "")}
    return _script(launch, share, FIRST, changes | {"dependency": f"afterany:{after}"} if after else changes)


def later_job(launch: Launch, share: Share, after: Sequence[str], *, is_spare: bool) -> Script:
    """Returns a job like the first ones, which starts when any of the jobs in `after` has ended."""
    dependency = "?".join(f"afterany:{job}" for job in after) or None
    return _script(
        launch, share, SPARE if is_spare else LATER, {"dependency": dependency, "begin": None, "hold": None}
    )


def _script(launch: Launch, share: Share, kind: str, changes: Directives) -> Script:
    assert launch.packing
    command = python_module(_MODULE, share.folder, share.name, share.jobs, kind)
    return Script(launch.packing.directives | changes, launch.site.setup, command)
