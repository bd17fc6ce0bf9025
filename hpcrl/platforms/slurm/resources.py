"""Works out the nodes, cores, GPUs and memory that a Slurm job asks for, and refuses what cannot fit."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.placement import Node, Plan, gpus_wanted, hosts_wanted, transform
from hpcrl.placement.sharing import busy_cpus
from hpcrl.platforms import memory
from hpcrl.platforms.memory import Need
from hpcrl.platforms.slurm import commands
from hpcrl.platforms.slurm.commands import MemoryRule, Partition
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.platforms.slurm.partitions import facts_of
from hpcrl.platforms.slurm.sbatch_options import MEMORY_DIRECTIVES, overlay, parse_megabytes
from hpcrl.store.identity import Directives, SlurmOptions

_MORE_GPUS = "ask for more GPUs, with --sbatch gpus-per-node=N"


class _Demand(NamedTuple):
    """What a job's busiest node is to hold."""

    cpus: int
    least_cpus: int  # if the roles that mostly wait share theirs
    memory: Need
    gpus: int = 0
    tasks: int = 1
    nodes: int = 1
    subject: str = "The run needs"
    for_cores: str = "Lower collector.count, raise collector.nodes, or use --collector-partition"
    for_replay: str = "Lower algo.replay_capacity, or raise learner.nodes"
    for_envs: str = "Lower collector.envs, collector.count or eval.episodes, or raise collector.nodes"


def provisional_plan(
    config: Config, partition: Partition | None, *, elastic: bool = False, hosts: Sequence[str] = ()
) -> Plan:
    """Returns a plan for nodes like the partition's largest, for use before the real ones are known."""
    cpus, gpus = (partition.cpus, partition.gpus) if partition else (1, gpus_wanted(config))
    nodes = [Node(name, cpus, gpus) for name in hosts or hosts_wanted(config, elastic=elastic)]
    return transform(config, nodes, "slurm", elastic=elastic)


def takes_gpus(config: Config) -> bool:
    """Says whether the ranks train on GPUs where there are any."""
    return config.learner.gpus_per_rank != 0 and config.learner.device != "cpu"


def gpus_used(config: Config, plan: Plan) -> Counter[str | None]:
    """Returns how many GPUs of each node the plan's roles take."""
    used: Counter[str | None] = Counter()
    for slot in plan.roles:
        if slot.gpu is not None:
            count = (config.learner.gpus_per_rank or 1) if slot.kind == "learner" else 1
            used[slot.host] = max(used[slot.host], slot.gpu + count)
    return used


def of_main_job(
    config: Config, options: SlurmOptions, partition: Partition | None, runs: int = 1
) -> Directives:
    """Returns the directives for a job's nodes, cores, GPUs and memory, without the user's own.

    It trains `runs` such runs at once. They share the nodes and the GPUs, and each adds its cores and memory.
    """
    given = options.directives
    plan = provisional_plan(config, partition, elastic=options.collector_directives is not None)
    if partition and len(plan.nodes) > partition.nodes:
        raise InputError(
            f"The run needs {len(plan.nodes)} nodes, but partition {partition.name} has {partition.nodes}. "
            "Lower learner.nodes or collector.nodes."
        )
    by_node = [slots for node in plan.nodes if (slots := [s for s in plan.roles if s.host == node.name])]
    cpus, tasks = max(sum(slot.cpus for slot in slots) for slots in by_node), config.learner.ranks_per_node
    needs = [memory.of_roles(slots, config, options) for slots in by_node]
    fullest = max(needs, key=lambda need: need.replay + need.envs)
    has_list = given.get("nodelist") and commands.has_slurm()
    nodes = max(len(plan.nodes), len(commands.host_names(str(given["nodelist"])) if has_list else []))
    demand = _Demand(
        cpus=runs * tasks * math.ceil(cpus / tasks),
        least_cpus=cpus - 2,  # the coordinator and the evaluator
        memory=fullest._replace(total=max(need.total for need in needs)).times(runs),
        gpus=max(gpus_used(config, plan).values(), default=0),
        tasks=tasks,
        nodes=nodes,
    )
    if runs > 1:
        demand = demand._replace(
            least_cpus=runs * max(busy_cpus(config, slots) for slots in by_node),
            subject=f"{runs} runs need",
            for_cores="Lower --runs-per-job or collector.count",
            for_replay="Lower --runs-per-job or algo.replay_capacity",
            for_envs="Lower --runs-per-job, collector.envs or eval.episodes",
        )
    return {
        "nodes": str(nodes),
        "nodelist": ",".join(node.name for node in plan.nodes if not node.name.startswith("<")) or None,
        "ntasks-per-node": str(tasks),
        **_of_node(demand, options, partition),
    }


def of_collector(config: Config, options: SlurmOptions, partition: Partition | None) -> Directives:
    """Returns the cores and memory of one elastic collector. `options` hold its own job's directives."""
    need = memory.of_elastic_collector(config, options)
    demand = _Demand(
        config.collector.cpus, 1, need, subject="A collector needs", for_envs="Lower collector.envs"
    )
    return _of_node(demand, options, partition)


def of_serial_run(config: Config, options: SlurmOptions, partition: Partition) -> Directives:
    wants_gpu = partition.gpus and takes_gpus(config)
    return _of_node(
        _Demand(2, 1, memory.of_serial_run(config), gpus=1 if wants_gpu else 0), options, partition
    )


def gpu_request(count: int, nodes: int, options: SlurmOptions, partition: str) -> str | None:
    """Returns the value of --gpus-per-node that gives each node at least `count` GPUs, as the site allows."""
    facts = facts_of(options, partition)
    if count and facts.gpu_counts:
        most = max(facts.gpu_counts)
        if count > most:
            raise InputError(
                f"The run needs {count} GPUs on a node, but the profile's gpu_counts allow {most}. Lower "
                "learner.ranks_per_node, or choose another partition or profile."
            )
        count = most if nodes > 1 else min(one for one in facts.gpu_counts if one >= count)
    return f"{facts.gpu_type + ':' if facts.gpu_type else ''}{count}" if count else None


def with_given(ours: Directives, given: Directives) -> Directives:
    """Returns hpcrl's directives with the user's on top.

    Sites that fix the cores for each GPU check --cpus-per-task, so --cpus-per-gpu becomes that where it can.
    """
    whole = overlay(ours, given)
    if not whole.get("cpus-per-gpu"):
        return whole
    nodes, cpus, gpus = Script(whole, (), []).size()
    if not gpus:
        return overlay(ours, {key: value for key, value in given.items() if key != "cpus-per-gpu"})
    tasks = nodes * _tasks_per_node(whole)
    return whole if cpus % tasks else overlay(whole, {"cpus-per-task": str(cpus // tasks)})


def _tasks_per_node(directives: Directives) -> int:
    return max(1, int(text)) if (text := str(directives.get("ntasks-per-node"))).isdecimal() else 1


def memory_rule(directives: Directives, partition: Partition | None, gpus: int) -> MemoryRule:
    """Returns what gives a job with these directives its memory. With no rule, it has all of a node's."""
    for key, unit in zip(MEMORY_DIRECTIVES, ("Node", "CPU", "GPU"), strict=True):
        if directives.get(key):
            return MemoryRule(parse_megabytes(str(directives[key])), unit)
    if partition and gpus and partition.default_gpu_memory.megabytes:
        return partition.default_gpu_memory
    return partition.default_memory if partition else MemoryRule()


def _of_node(demand: _Demand, options: SlurmOptions, partition: Partition | None) -> Directives:
    """Returns the cores, GPUs and memory to ask of each node, within what the site and the user allow."""
    given = options.directives
    tasks = _tasks_per_node({"ntasks-per-node": str(demand.tasks)} | given)
    name = partition.name if partition else str(given.get("partition") or "")
    ours: Directives = {
        "cpus-per-task": str(math.ceil(demand.cpus / tasks)),
        "gpus-per-node": gpu_request(demand.gpus, demand.nodes, options, name),
    }
    layout: Directives = {"nodes": str(demand.nodes), "ntasks-per-node": str(tasks)}
    nodes, all_cpus, all_gpus = Script(with_given(ours | layout, given), (), []).size()
    cpus, gpus = all_cpus // nodes, all_gpus // nodes
    follows_gpus = bool(gpus and given.get("cpus-per-gpu"))
    are_fixed = follows_gpus or bool(given.get("cpus-per-task"))
    most_cpus = cpus if are_fixed else max(tasks, partition.cpus // tasks * tasks) if partition else math.inf
    if follows_gpus:
        _require_cores(demand, cpus, f"the site gives {cpus} with {gpus} GPU(s)", _MORE_GPUS)
    elif partition and not are_fixed:
        _require_cores(demand, partition.cpus, f"the nodes of {name} have {partition.cpus}")

    megabytes = demand.memory.total
    if partition and partition.megabytes > 1:
        if not given.get("mem") or demand.memory.replay > partition.megabytes:
            _require_memory(demand, partition.megabytes, f"the nodes of {name} have")
        megabytes = min(megabytes, partition.megabytes)
    per_cpu = partition.max_megabytes_per_cpu if partition else 0
    if options.forbids_memory:
        rule = memory_rule(given, partition, gpus)
        per_cpu = rule.megabytes if rule.per == "CPU" else 0
        if rule.megabytes and partition and not (partition.whole_nodes or given.get("exclusive")):
            fix = _MORE_GPUS if follows_gpus or rule.per == "GPU" else ""
            _require_memory(
                demand, rule.of_node(int(most_cpus), gpus), "a job that asks for no memory gets", fix
            )
    elif any(map(given.get, MEMORY_DIRECTIVES)):
        per_cpu = 0  # the user has sized it
    elif per_cpu and are_fixed:
        fix = _MORE_GPUS if follows_gpus else "raise cpus-per-task"
        _require_memory(demand, per_cpu * cpus, f"{name} allows a job of {cpus} cores", fix)
        megabytes = min(megabytes, per_cpu * cpus)
    if not are_fixed:
        cpus = int(min(most_cpus, max(cpus, math.ceil(megabytes / per_cpu) if per_cpu else 0)))
        ours["cpus-per-task"] = str(math.ceil(cpus / tasks))
    return ours | {"mem": f"{megabytes}M" if not partition or partition.megabytes > 1 else None}


def _require_cores(demand: _Demand, cpus: int, limit: str, fix: str = "") -> None:
    if demand.least_cpus > cpus:
        raise InputError(
            f"{demand.subject} {demand.least_cpus} cores or more on one node, but {limit}. "
            f"{demand.for_cores}.{fix and f' Or {fix}.'}"
        )


def _require_memory(demand: _Demand, megabytes: int, limit: str, fix: str = "") -> None:
    replay, envs = demand.memory.replay, demand.memory.envs
    if replay + envs > megabytes:
        what, advice = ("a full replay", demand.for_replay) if replay > envs else ("envs", demand.for_envs)
        raise InputError(
            f"{demand.subject} about {(replay + envs) / 1024:,.1f} GiB on one node, mostly for {what}, but "
            f"{limit} {megabytes / 1024:,.1f} GiB. {advice}.{fix and f' Or {fix}.'}"
        )
