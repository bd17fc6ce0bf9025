"""Describes a job that is about to be queued, in comments below its script."""

from typing import NamedTuple

from hpcrl.config import Config
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.platforms.slurm.sbatch_options import format_time, parse_time
from hpcrl.store.identity import Launch


class Workload(NamedTuple):
    """How many runs one sbatch call stands for."""

    runs: int  # with all trials of a search
    at_once: int  # over all jobs
    per_job: int


def describe(job: Script, config: Config, launch: Launch, workload: Workload) -> str:
    """Returns the job's script, followed by its cost."""
    nodes, cpus, gpus = job.size()
    if launch.is_elastic:
        cpus += workload.per_job * config.collectors * config.collector.cpus
    each = "each" if workload.per_job == 1 else f"each {workload.per_job} in a job"
    size = f"{nodes} node(s), {cpus} cores and {gpus} GPU(s)"
    seconds = parse_time(str(job.directives.get("time") or 0))
    hours = workload.runs / workload.per_job * (seconds or 3600) / 3600
    span = f"{format_time(seconds)}, the limit of a job" if seconds else "an hour"
    lines = [
        f"{workload.runs} run(s), {workload.at_once} at a time, {each} with {size}.",
        f"If each trains for {span}: {hours * cpus:,.1f} CPU hours and {hours * gpus:,.1f} GPU hours.",
    ]
    return job.text() + "".join(f"# {line}\n" for line in lines)
