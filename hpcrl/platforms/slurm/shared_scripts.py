"""Builds the scripts of Slurm jobs that several runs share."""

import math
from collections.abc import Sequence
from pathlib import Path

from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.platforms.child_process import python_module
from hpcrl.platforms.packing import require_free_ports, require_one_node
from hpcrl.platforms.shared_job import Share
from hpcrl.platforms.slurm import job_builders
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.platforms.slurm.sbatch_options import parse_megabytes
from hpcrl.store.identity import Directives, Launch, Packing, SlurmOptions

# The kinds of job. A search's spare waits in the queue until another of its jobs ends, and takes its place.
FIRST, LATER, SPARE = "first", "later", "spare"
_MODULE = "hpcrl.platforms.slurm.shared_batch_job"


def directives_for(
    jobs: Sequence[Script], config: Config, launch: Launch, packing: Packing, folder: Path
) -> Directives:
    """Returns the directives of a job with room for `runs_at_once` of the runs, whose own jobs are `jobs`.

    The runs share the GPUs. Cores and memory are multiplied, unless the user has given them.
    """
    options, count = launch.slurm or SlurmOptions(), packing.runs_at_once
    directives = job_builders.for_any_of(jobs, folder) | {"job-name": packing.name}
    if count == 1:
        return directives
    require_one_node(config, "With --runs-per-job, a job has one node")
    require_free_ports(config)
    if launch.is_elastic:
        raise InputError('--runs-per-job keeps the collectors in the job. Give --collector-partition "".')
    partition, _ = job_builders.partition_of(options.directives, jobs[0].directives)
    if directives.get("cpus-per-task") and "cpus-per-task" not in options.directives:
        least = config.learner.ranks * (config.learner.cpus or 1) + config.collectors * config.collector.cpus
        if partition and count * least > partition.cpus:
            raise InputError(
                f"{count} runs need {count * least} cores, but the nodes of {partition.name} have "
                f"{partition.cpus}. Lower --runs-per-job or collector.count."
            )
        most = partition.cpus // config.learner.ranks if partition else math.inf
        directives["cpus-per-task"] = str(min(count * int(str(directives["cpus-per-task"])), most))
    if directives.get("mem") and "mem" not in options.directives:
        megabytes = count * parse_megabytes(str(directives["mem"]))
        are_on_gpus = config.learner.envs and directives.get("gpus-per-node")
        if partition and not are_on_gpus and count * (options.replay_bytes >> 20) > partition.megabytes:
            raise InputError(
                f"The replays of {count} runs do not fit in the {partition.megabytes / 1024:,.1f} GiB of a "
                f"node of {partition.name}. Lower --runs-per-job or algo.replay_capacity."
            )
        directives["mem"] = f"{min(megabytes, partition.megabytes if partition else megabytes)}M"
    return directives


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
