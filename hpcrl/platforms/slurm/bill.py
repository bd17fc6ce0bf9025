"""Works out what Slurm holds for a job and bills, which may be more than the job asks for."""

import math
import re
from typing import NamedTuple

from hpcrl.platforms.slurm.commands import Partition
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.platforms.slurm.resources import memory_rule


class Bill(NamedTuple):
    """What a job holds, over all its nodes."""

    nodes: int
    cpus: int
    gpus: int
    reason: str = ""  # for which that is more than the job asks for
    units: float | None = None  # by the partition's TRESBillingWeights, if it has any


def of_job(job: Script, partition: Partition | None) -> Bill:
    nodes, cpus, gpus = job.size()
    if partition is None:
        return Bill(nodes, cpus, gpus)
    rule, reason = memory_rule(job.directives, partition, gpus), ""
    if partition.whole_nodes or job.directives.get("exclusive") is True:
        cpus, gpus = nodes * partition.cpus, nodes * partition.gpus
        reason = "it gets whole nodes"
    megabytes = rule.of_node(cpus // nodes, gpus // nodes) or partition.megabytes
    most = partition.max_megabytes_per_cpu
    if most and rule.megabytes and (needed := nodes * math.ceil(megabytes / most)) > cpus:
        cpus, reason = needed, f"{partition.name} allows {most:,} MB for each core"
    held = {"cpu": cpus, "mem": nodes * megabytes, "gres/gpu": gpus, "node": nodes}
    return Bill(nodes, cpus, gpus, reason, _units(held, str(job.directives), partition))


def _units(held: dict[str, int], asked: str, partition: Partition) -> float | None:
    """Weighs the resources. The weight of a type of GPU counts if it is the only one, or the job names it."""
    weights = re.findall(r"([^,=]+)=(-?[0-9]*\.?[0-9]+)([kmgtp]?)", partition.billing_weights.lower())
    types = [name for name, *_ in weights if name.startswith("gres/gpu:")]
    named = [name for name in types if f"{name.partition(':')[2]}:" in asked.lower()]
    held = held | dict.fromkeys(named or (types if len(types) == 1 else []), held["gres/gpu"])
    parts = []
    for name, weight, suffix in weights:
        power = " kmgtp".index(suffix) - 2 * (name == "mem") if suffix else 0  # memory is in megabytes
        parts.append(held.get(name, 0) * float(weight) / 1024**power)
    return (max if partition.bills_the_largest else sum)(parts) if parts else None
