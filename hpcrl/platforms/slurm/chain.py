"""Queues, finds and cancels the links of a chain: jobs that wait to take over from the one before.

A chain crosses the wall limit at a site where jobs may neither requeue nor submit. The links of a job array
are arrays too, and task i hands over to task i. A link trains only the runs that were handed to it.
"""

import logging
from dataclasses import replace

from hpcrl.core.errors import RunError
from hpcrl.platforms.slurm import commands, scripts
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.store.identity import Launch

log = logging.getLogger(__name__)


def queue_links(first: Script, first_id: str, launch: Launch) -> list[str]:
    """Queues the launch's chain behind a job or an array, and returns the links' ids."""
    wanted = launch.slurm.chain if launch.slurm else 0
    named, ids = replace(first, directives=first.directives | {"job-name": launch.chain_name}), [first_id]
    try:
        for _ in range(wanted):
            ids.append(scripts.following(named, ids[-1:]).submit())
    except RunError as error:
        log.warning("The chain has %d of its %d further jobs. %s", len(ids) - 1, wanted, error)
    return ids[1:]


def links_after(job_id: str, launch: Launch) -> list[commands.Job]:
    """Returns the live links that follow the job, the next one first."""
    task = job_id.partition("_")[2]
    # Shared jobs outside an array are successors. They have the chain's name, but each has runs of its own.
    if not launch.chain_name or (launch.packing and not task):
        return []
    links = [
        job
        for job in commands.jobs_named(launch.chain_name, launch.cluster)
        if job.is_live and _number(job.id) > _number(job_id) and job.id.partition("_")[2] == task
    ]
    return sorted(links, key=lambda job: _number(job.id))


def _number(job_id: str) -> int:
    return int(job_id.partition("_")[0])


def cancel_links(job_id: str, launch: Launch) -> None:
    commands.cancel([job.id for job in links_after(job_id, launch)], cluster=launch.cluster)
