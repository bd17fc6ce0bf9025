"""Works out the nodes, cores, GPUs and memory that a Slurm job asks for, and refuses what cannot fit."""

import math
from collections import Counter
from collections.abc import Sequence

from hpcrl.config import Config, EnvConfig
from hpcrl.config.simulators import suite_of
from hpcrl.core.errors import InputError
from hpcrl.placement import Node, Plan, Slot, gpus_wanted, hosts_wanted, transform
from hpcrl.platforms.slurm import commands
from hpcrl.platforms.slurm.commands import Partition
from hpcrl.store.identity import Directives, SlurmOptions

_MEGABYTES = {"coordinator": 500, "learner": 2000, "collector": 1000, "inference": 1500, "evaluator": 1000}
_CUDA_MEGABYTES = 3000
_SIMULATOR_MEGABYTES = 2000  # of a suite's tensor env, with its compiler
_GPU_SIMULATOR_MEGABYTES = 8000
# Of the weights. A rank also has gradients, optimiser state, targets, and what it is sending and saving.
_MODEL_COPIES = {"coordinator": 0, "learner": 10, "collector": 3, "inference": 3, "evaluator": 4}


def provisional_plan(
    config: Config, partition: Partition | None, *, elastic: bool = False, hosts: Sequence[str] = ()
) -> Plan:
    """Returns a plan for nodes like the partition's largest, for use before the real ones are known."""
    cpus, gpus = (partition.cpus, partition.gpus) if partition else (1, gpus_wanted(config))
    nodes = [Node(name, cpus, gpus) for name in hosts or hosts_wanted(config, elastic=elastic)]
    return transform(config, nodes, "slurm", elastic=elastic)


def of_main_job(
    config: Config, options: SlurmOptions, partition: Partition | None, runs: int = 1
) -> Directives:
    """Returns the directives for a job's nodes, cores, GPUs and memory.

    It trains `runs` such runs at once. They share the nodes and the GPUs, and each adds its cores and memory.
    """
    given, elastic = options.directives, options.collector_directives is not None
    plan = provisional_plan(config, partition, elastic=elastic)
    cpus: Counter[str] = Counter()
    megabytes: Counter[str] = Counter()
    replay = (options.replay_bytes >> 20) // config.learner.ranks
    if config.learner.envs and any(slot.kind == "learner" and slot.gpu is not None for slot in plan.roles):
        replay = 0  # it is in the GPUs' memory
    for slot in plan.roles:
        if slot.host:
            cpus[slot.host] += slot.cpus
            megabytes[slot.host] += _megabytes(slot, config, options) + (
                math.ceil(1.3 * replay) if slot.kind == "learner" else 0
            )
    tasks, memory = config.learner.ranks_per_node, runs * max(megabytes.values())
    cpus_per_task = runs * math.ceil(max(cpus.values()) / tasks)
    if partition:
        _require_fit(partition, len(plan.nodes), max(cpus.values()), replay * tasks, given)
        if runs > 1:
            _require_room_for(runs, partition, _busy_cpus(config, plan), replay * tasks, given)
        cpus_per_task = min(cpus_per_task, max(1, partition.cpus // tasks))
        memory = min(memory, partition.megabytes)
    per_rank = config.learner.gpus_per_rank or 1
    gpus = max(
        (s.gpu + (per_rank if s.kind == "learner" else 1) for s in plan.roles if s.gpu is not None), default=0
    )
    named = [node.name for node in plan.nodes if not node.name.startswith("<")]
    has_list = given.get("nodelist") and commands.has_slurm()
    listed = commands.host_names(str(given["nodelist"])) if has_list else []
    return {
        "nodes": str(max(len(plan.nodes), len(listed))),
        "nodelist": ",".join(named) or None,
        "ntasks-per-node": str(tasks),
        "cpus-per-task": str(cpus_per_task),
        "gpus-per-node": str(gpus) if gpus else None,
        "mem": f"{memory}M" if not partition or partition.megabytes > 1 else None,  # 1: memory is not tracked
    }


def _busy_cpus(config: Config, plan: Plan) -> int:
    """Returns the cores that ranks and collectors keep busy on the node that has most."""
    cpus: Counter[str] = Counter()
    for slot in plan.roles:
        if slot.host and slot.kind in ("learner", "collector"):
            cpus[slot.host] += (config.learner.cpus or 1) if slot.kind == "learner" else slot.cpus
    return max(cpus.values())


def collector_megabytes(config: Config, options: SlurmOptions) -> int:
    """Returns the memory for the job of one elastic collector, with its batch process."""
    return 2 * _MEGABYTES["collector"] + _model_megabytes("collector", config, options)


def serial_megabytes(config: Config) -> int:
    return 8000 + sum(map(_simulator_megabytes, [config.env, config.env, *config.eval_envs.values()]))


def _megabytes(slot: Slot, config: Config, options: SlurmOptions) -> int:
    cuda = _CUDA_MEGABYTES if slot.gpu is not None else 0
    envs = {"learner": [config.env], "evaluator": [config.env, *config.eval_envs.values()]}
    simulators = sum(map(_simulator_megabytes, envs.get(slot.kind, []))) if config.learner.envs else 0
    return _MEGABYTES[slot.kind] + cuda + simulators + _model_megabytes(slot.kind, config, options)


def _simulator_megabytes(env: EnvConfig) -> int:
    if env.is_on_gpu:
        return _GPU_SIMULATOR_MEGABYTES
    return _SIMULATOR_MEGABYTES if env.is_alone or suite_of(env.id) else 0


def _model_megabytes(kind: str, config: Config, options: SlurmOptions) -> int:
    snapshots = config.league.cache_size if config.league and kind not in ("coordinator", "inference") else 0
    return (_MODEL_COPIES[kind] + snapshots) * (options.model_bytes >> 20)


def _require_fit(
    partition: Partition, nodes: int, cpus: int, replay_megabytes: int, given: Directives
) -> None:
    if nodes > partition.nodes:
        raise InputError(
            f"The run needs {nodes} nodes, but partition {partition.name} has {partition.nodes}. "
            "Lower learner.nodes or collector.nodes."
        )
    # The coordinator and the evaluator mostly wait, so they may share cores.
    if cpus - 2 > partition.cpus and "cpus-per-task" not in given:
        raise InputError(
            f"The run needs {cpus} cores on one node, but those of {partition.name} have {partition.cpus}. "
            "Lower collector.count, raise collector.nodes, or use --collector-partition."
        )
    if 1 < partition.megabytes < replay_megabytes:
        raise InputError(
            f"A full replay needs about {replay_megabytes / 1024:,.1f} GiB on each node, but those of "
            f"{partition.name} have {partition.megabytes / 1024:,.1f} GiB. Lower algo.replay_capacity, or "
            "raise learner.nodes."
        )


def _require_room_for(
    runs: int, partition: Partition, cpus: int, replay_megabytes: int, given: Directives
) -> None:
    """Raises InputError unless a node holds the `cpus` and replays of so many runs at once."""
    if runs * cpus > partition.cpus and "cpus-per-task" not in given:
        raise InputError(
            f"{runs} runs need {runs * cpus} cores, but the nodes of {partition.name} have "
            f"{partition.cpus}. Lower --runs-per-job or collector.count."
        )
    if 1 < partition.megabytes < runs * replay_megabytes and "mem" not in given:
        raise InputError(
            f"The replays of {runs} runs do not fit in the {partition.megabytes / 1024:,.1f} GiB of a "
            f"node of {partition.name}. Lower --runs-per-job or algo.replay_capacity."
        )
