"""Describes a job that is about to be queued, in comments below its script."""

import math
import shlex
from pathlib import Path
from typing import NamedTuple

from hpcrl.config import Config
from hpcrl.config.credentials import hidden
from hpcrl.core.errors import HpcrlError
from hpcrl.placement import Plan
from hpcrl.platforms.site_python import python_of
from hpcrl.platforms.slurm import bill, calls, job_builders, resources
from hpcrl.platforms.slurm.bill import Bill
from hpcrl.platforms.slurm.commands import Partition
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.platforms.slurm.role_steps import RoleSteps, is_in_node_step, mpi_method
from hpcrl.platforms.slurm.sbatch_options import format_time, parse_time
from hpcrl.store.identity import Launch, SlurmOptions
from hpcrl.store.rundir import RunDir

_SHOWN_STEPS = 8


class Workload(NamedTuple):
    """How many runs one sbatch call stands for."""

    runs: int  # with all trials of a search
    at_once: int  # over all jobs
    per_job: int


def describe(job: Script, config: Config, launch: Launch, workload: Workload) -> str:
    """Returns the job's script, followed by its steps and its cost."""
    options = launch.slurm or SlurmOptions()
    partition = _partition(job, options)
    plan, held = (
        resources.provisional_plan(config, partition, elastic=launch.is_elastic),
        bill.of_job(job, partition),
    )
    nodes, cpus, gpus = job.size()
    lines = _steps(plan, config, launch)
    if held.reason and (held.cpus, held.gpus) != (cpus, gpus):
        lines.append(
            f"The job asks for {cpus} cores and {gpus} GPU(s), but is billed for {held.cpus} cores and "
            f"{held.gpus} GPU(s), because {held.reason}."
        )
    if (idle := held.gpus - workload.per_job * _busy_gpus(plan, config)) > 0:
        lines.append(
            f"WARNING: {idle} of {held.gpus} GPU(s) would be billed but idle. {_advice(plan, config)}"
        )
    cpus, units = held.cpus, held.units
    if launch.is_elastic:
        one, count = _collectors_bill(config, launch), workload.per_job * config.collectors
        cpus += count * one.cpus
        if units is not None or one.units is not None:  # without weights, Slurm bills the cores
            units = (held.cpus if units is None else units) + count * (
                one.cpus if one.units is None else one.units
            )
    each = "each" if workload.per_job == 1 else f"up to {workload.per_job} in a job"
    size = f"{nodes} node(s), {cpus} cores and {held.gpus} GPU(s)"
    seconds = parse_time(str(job.directives.get("time") or 0))
    jobs = math.ceil(workload.runs / workload.per_job)  # one that is partly filled is billed in full
    hours = jobs * (seconds or 3600) / 3600
    span = f"{format_time(seconds)}, the limit of a job" if seconds else "an hour"
    lines += [
        f"{workload.runs} run(s), {workload.at_once} at a time, {each} with {size}.",
        f"If each trains for {span}: {hours * cpus:,.1f} CPU hours and {hours * held.gpus:,.1f} GPU hours.",
    ]
    if partition and partition.whole_nodes:
        lines.append(f"That is {hours * nodes:,.1f} node hours.")
    if units is not None:
        lines.append(f"By the site's TRESBillingWeights, that is {hours * units:,.1f} billing hours.")
    if options.chain:
        lines.append(
            f"A chain of {options.chain} further job(s) would wait behind each job, so the bill can be up to "
            f"{options.chain + 1} times as high. Jobs that no run needs are cancelled."
        )
    if partition is None:
        lines.append(
            "This machine has no Slurm, so this leaves out the partition's GPUs and the profile's "
            "[partitions]. For the real script and bill, repeat the command on the cluster."
        )
    return job.text() + "".join(f"# {part}\n" for line in lines for part in line.splitlines())


def _partition(job: Script, options: SlurmOptions) -> Partition | None:
    return calls.until_answered(lambda: job_builders.partition_of(job.directives, options=options))[0]


def _collectors_bill(config: Config, launch: Launch) -> Bill:
    job = job_builders.collector_array(RunDir(Path(launch.cwd, "run")), config, launch, [0])
    return bill.of_job(job, _partition(job, launch.slurm or SlurmOptions()))


def _busy_gpus(plan: Plan, config: Config) -> int:
    return sum(resources.gpus_used(config, plan).values())


def _advice(plan: Plan, config: Config) -> str:
    if not (used := resources.gpus_used(config, plan)):
        return "Choose a partition without GPUs."
    if len(used) < len(plan.nodes):
        return "Run the collectors on a partition without GPUs, with --collector-partition."
    return "Raise learner.ranks_per_node or --runs-per-job, or choose a partition with shared nodes."


def _steps(plan: Plan, config: Config, launch: Launch) -> list[str]:
    """Returns the commands of a run's steps, with a placeholder for each name that only the job knows."""
    steps, units = RoleSteps("ID", launch), [unit for unit in plan.units() if not unit.elastic]
    shown, notes = [], []
    for unit in [one for one in units if not is_in_node_step(one)]:
        try:
            setting, python = config.cluster.mpi, python_of(launch.site, set_up=True)
            method = mpi_method(setting, python) if len(unit.slots) > 1 else "none"
            shown.append(steps.of_unit(unit, method, {})[0])
        except HpcrlError as error:
            shown.append(steps.of_unit(unit, f"<{config.cluster.mpi}>", {})[0])
            notes = [f"How the ranks would start cannot be settled here. {error}"]
    hosts = dict.fromkeys(unit.hosts[0] for unit in units if is_in_node_step(unit))
    shown += [steps.of_node(host, {})[0] for host in hosts]
    lines = ["A run's steps:", *(f"  {shlex.join(hidden(command))} ..." for command in shown[:_SHOWN_STEPS])]
    lines += [f"  and {len(shown) - _SHOWN_STEPS} more"] * (len(shown) > _SHOWN_STEPS)
    return [*lines, *notes, f"Each role runs in: {shlex.join(hidden(python_of(launch.site)))}"]
