"""Finds what a job may ask of a partition and how it is billed, from scontrol and the profile."""

import fnmatch
import re
from collections.abc import Mapping

from msgspec import structs

from hpcrl.core.errors import RunError
from hpcrl.platforms.slurm import calls, commands
from hpcrl.platforms.slurm.commands import MemoryRule, Partition
from hpcrl.store.identity import PartitionFacts, SlurmOptions


def facts_of(options: SlurmOptions, names: str) -> PartitionFacts:
    """Returns what the profile says of the partitions. The name wins, and then the longest pattern."""
    known: dict[str, object] = {}
    for pattern in sorted(options.partitions, key=lambda one: (one in names.split(","), len(one))):
        if any(fnmatch.fnmatchcase(name, pattern) for name in names.split(",")):
            said = structs.asdict(options.partitions[pattern])
            known |= {key: value for key, value in said.items() if value is not None}
    return structs.replace(PartitionFacts(), **known)


def describe(names: str | None, options: SlurmOptions) -> Partition:
    """Describes a comma-separated list of partitions as one, or the default partition if none is named."""
    partition = commands.partition(names, options.cluster)
    nodes = _shown("node", partition.examples, options.cluster) if partition.examples else []
    if nodes and all("CPUTot" in node for node in nodes):
        partition = partition._replace(
            cpus=max(_usable_cpus(node, options) for node in nodes),
            megabytes=max(_number(node, "RealMemory") - _number(node, "MemSpecLimit") for node in nodes),
        )
    facts = facts_of(options, partition.name)
    partition = _with_rules(partition, options.cluster)
    if facts.megabytes_per_cpu:
        rule = MemoryRule(facts.megabytes_per_cpu, "CPU")
        partition = partition._replace(default_memory=rule, default_gpu_memory=MemoryRule())
    return partition._replace(
        cpus=facts.usable_cpus or partition.cpus,
        whole_nodes=partition.whole_nodes if facts.whole_nodes is None else facts.whole_nodes,
    )


def _usable_cpus(node: Mapping[str, str], options: SlurmOptions) -> int:
    """Returns the node's CPUs, without those kept for the system and the threads that a job declines."""
    cpus, given = _number(node, "CPUEfctv") or _number(node, "CPUTot"), options.directives
    threads = 1 if given.get("hint") == "nomultithread" else _number(given, "threads-per-core")
    cores = _number(node, "Sockets") * _number(node, "CoresPerSocket") - _number(node, "CoreSpecCount")
    return min(cpus, cores * threads or cpus)


def _with_rules(partition: Partition, cluster: str | None) -> Partition:
    """Adds the rules for memory and billing. Slurm's own are for a partition that has none."""
    # With several partitions the job may start in any, and Slurm tries the first one first.
    own = next(iter(_shown("partition", partition.name.partition(",")[0], cluster)), {})
    common = dict(
        re.findall(r"^(\w+) *= (\S+)", "\n".join(_scontrol("show", "config", cluster=cluster)), re.M)
    )

    def rule(prefix: str, *units: str) -> MemoryRule:
        found = (MemoryRule(_number(one, prefix + unit), unit) for one in (own, common) for unit in units)
        return next((one for one in found if one.megabytes), MemoryRule())

    most = rule("MaxMemPer", "CPU", "Node")
    cpus, megabytes = partition.cpus, partition.megabytes
    if "," not in partition.name:  # another of the list may allow more
        cpus = min(cpus, _number(own, "MaxCPUsPerNode") or cpus)
        megabytes = min(megabytes, most.of_node(cpus, 0) or megabytes)
    for_gpus = re.search(r"DefMemPerGPU=([0-9]+)", f"{own.get('JobDefaults')} {common.get('JobDefaults')}")
    is_shared = own.get("OverSubscribe") != "EXCLUSIVE" and own.get("Exclusive") not in ("NODE", "TOPO")
    return partition._replace(
        cpus=cpus,
        megabytes=megabytes,
        default_memory=rule("DefMemPer", "CPU", "Node"),
        default_gpu_memory=MemoryRule(int(for_gpus[1]) if for_gpus else 0, "GPU"),
        max_megabytes_per_cpu=most.megabytes if most.per == "CPU" else 0,
        whole_nodes=not is_shared or common.get("SelectType") == "select/linear",
        billing_weights=own.get("TRESBillingWeights", "").replace("(null)", ""),
        bills_the_largest="MAX_TRES" in common.get("PriorityFlags", ""),
    )


def _shown(entity: str, names: str, cluster: str | None) -> list[dict[str, str]]:
    lines = _scontrol("--oneliner", "--all", "show", entity, names, cluster=cluster)
    return [dict(re.findall(r"(?:^| )(\w+)=(\S*)", line)) for line in lines]


def _scontrol(*arguments: str, cluster: str | None) -> list[str]:
    """Returns what scontrol prints, or nothing at a site that hides it from users."""
    try:
        return calls.lines("scontrol", *arguments, cluster=cluster)
    except calls.NoAnswer:
        raise
    except RunError:
        return []


def _number(fields: Mapping[str, object], key: str) -> int:
    """Returns a field's number, or 0 if it is missing or a word such as UNLIMITED."""
    return int(text) if (text := str(fields.get(key))).isdecimal() else 0
