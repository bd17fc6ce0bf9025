"""Builds each of a run's Slurm jobs with the resources it needs, and refuses what cannot fit."""

import math
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from hpcrl.config import Config, EnvConfig
from hpcrl.config.simulators import suite_of
from hpcrl.core.errors import InputError
from hpcrl.placement import Node, Plan, Slot, gpus_wanted, hosts_wanted, transform
from hpcrl.platforms.child_process import python_module
from hpcrl.platforms.slurm import commands
from hpcrl.platforms.slurm.commands import Partition
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.platforms.slurm.sbatch_options import format_time, overlay, parse_megabytes, parse_time
from hpcrl.store.identity import Directives, Launch, SlurmOptions
from hpcrl.store.rundir import RunDir

_SHARED_WITH_COLLECTORS = ("account", "clusters", "time", "no-requeue", "requeue", "wckey")
_ONLY_FOR_BATCH = (
    "requeue",
    "no-requeue",
    "output",
    "error",
    "open-mode",
    "signal",
    "array",
    "batch",
    "wait-all-nodes",
)
_BATCH_JOB = "hpcrl.platforms.slurm.batch_job"
_MEGABYTES = {"coordinator": 500, "learner": 2000, "collector": 1000, "inference": 1500, "evaluator": 1000}
_CUDA_MEGABYTES = 3000
_SIMULATOR_MEGABYTES = 2000  # of a suite's tensor env, with its compiler
_GPU_SIMULATOR_MEGABYTES = 8000
# Of the weights. A rank also has gradients, optimiser state, targets, and what it is sending and saving.
_MODEL_COPIES = {"coordinator": 0, "learner": 10, "collector": 3, "inference": 3, "evaluator": 4}


def warning_seconds(limit: int | None) -> int:
    """Returns how many seconds before a wall limit of `limit` seconds the job starts to save."""
    return min(max((limit or 10**6) // 4, 10), 120)


def array_name(run: RunDir) -> str:
    """Returns the name of the run's collector jobs. Two folders never share it, even with the same id."""
    if not run.exists():
        return "hpcrl-collectors-ID"
    identity = run.identity()
    name = f"hpcrl-collectors-{identity.id}"
    if folder := identity.launch.folder:
        name += f"-{zlib.crc32(os.fsencode(folder)):08x}"
    return name


def provisional_plan(
    config: Config, partition: Partition | None, *, elastic: bool = False, hosts: Sequence[str] = ()
) -> Plan:
    """Returns a plan for nodes like the partition's largest, for use before the real ones are known."""
    cpus, gpus = (partition.cpus, partition.gpus) if partition else (1, gpus_wanted(config))
    nodes = [Node(name, cpus, gpus) for name in hosts or hosts_wanted(config, elastic=elastic)]
    return transform(config, nodes, "slurm", elastic=elastic)


def main_job(run: RunDir, config: Config, launch: Launch, bad_nodes: Sequence[str] = ()) -> Script:
    """Returns the script of a run's main job, which holds every role but the elastic collectors.

    It excludes the `bad_nodes` if the job can do without them.
    """
    options = launch.slurm or SlurmOptions()
    given = options.directives
    partition, limit = partition_of(given, _resources(config, options, None))
    ours: Directives = {
        "job-name": config.name,
        **_resources(config, options, partition),
        "signal": f"B:USR2@{warning_seconds(limit)}",
        **common(run.log("job"), launch.cwd),
    }
    directives = overlay(ours, given)
    if partition and bad_nodes and given.get("exclude", "") is not None:
        directives |= _excluding(bad_nodes, partition, directives)
    return Script(directives, launch.site.setup, python_module(_BATCH_JOB, run.path))


def _excluding(bad_nodes: Sequence[str], partition: Partition, directives: Directives) -> Directives:
    """Returns an `exclude` with the bad nodes added, or nothing if the job could then never start."""

    def listed(key: str) -> set[str]:
        return set(commands.host_names(str(directives[key]))) if directives.get(key) else set()

    usable = set(commands.host_names(partition.hostlist)) - listed("exclude")
    avoided = usable & set(bad_nodes) - listed("nodelist")
    if not avoided or len(usable - avoided) < Script(directives, (), []).size()[0]:
        return {}
    return {"exclude": ",".join(map(str, filter(None, [directives.get("exclude"), *sorted(avoided)])))}


def _resources(config: Config, options: SlurmOptions, partition: Partition | None) -> Directives:
    """Returns the directives for the main job's nodes, cores, GPUs and memory."""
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
    tasks, memory = config.learner.ranks_per_node, max(megabytes.values())
    cpus_per_task = math.ceil(max(cpus.values()) / tasks)
    if partition:
        _require_fit(partition, len(plan.nodes), max(cpus.values()), replay * tasks, given)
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


def sweep_array(
    runs: Sequence[RunDir], jobs: Sequence[Script], parallel: int | None, after: str | None
) -> Script:
    """Returns a job array whose task i is the main job of run i. The jobs must have the same `shape()`."""
    directives = for_any_of(jobs, runs[0].path.parent) | {
        "array": f"0-{len(runs) - 1}" + (f"%{parallel}" if parallel else ""),
        **({"dependency": f"afterany:{after}"} if after else {}),
    }
    return Script(directives, jobs[0].setup, python_module(_BATCH_JOB, *(run.path for run in runs)))


def for_any_of(jobs: Sequence[Script], folder: Path) -> Directives:
    """Returns directives that suit each of the jobs, which have the same `shape()` and are for one folder."""
    memory = [str(job.directives["mem"]) for job in jobs if job.directives.get("mem")]
    return {
        **jobs[0].directives,
        "mem": max(memory, key=parse_megabytes, default=None),
        "output": _pattern(folder / "job.log"),  # each run's watchdog switches to that run's own log
    }


def interactive(config: Config, options: SlurmOptions) -> Directives:
    """Returns the srun options for a serial run on one node, by default for up to an hour."""
    given = {key: value for key, value in options.directives.items() if key not in _ONLY_FOR_BATCH}
    partition, _ = partition_of(given)
    assert partition
    wants_gpu = partition.gpus and config.learner.gpus_per_rank != 0 and config.learner.device != "cpu"
    megabytes = 8000 + sum(map(_simulator_megabytes, [config.env, config.env, *config.eval_envs.values()]))
    ours: Directives = {
        "job-name": f"debug-{config.name}",
        "time": format_time(min(3600, partition.max_seconds or 3600)),
        "cpus-per-task": str(min(2, partition.cpus)),
        "gpus-per-node": "1" if wants_gpu else None,
        "mem": f"{min(megabytes, partition.megabytes)}M" if partition.megabytes > 1 else None,
    }
    return overlay(ours, given) | {"nodes": "1", "ntasks": "1", "ntasks-per-node": None}


def collector_array(run: RunDir, config: Config, launch: Launch, indices: Iterable[int]) -> Script:
    """Returns the script of a job array with one elastic collector for each of the indices."""
    options = launch.slurm or SlurmOptions()
    shared = {key: value for key, value in options.directives.items() if key in _SHARED_WITH_COLLECTORS}
    shared |= {"mem": None} if options.directives.get("mem", "") is None else {}  # the site refuses it
    given = options.collector_directives or {}
    partition, _ = partition_of({"clusters": options.cluster} | given)
    wanted = parse_time(str(shared.get("time") or 0))
    if partition and partition.max_seconds and (wanted or 0) > partition.max_seconds:
        shared["time"] = format_time(partition.max_seconds)
    megabytes = 2 * _MEGABYTES["collector"] + _model_megabytes("collector", config, options)
    ours: Directives = {
        "job-name": array_name(run),
        "array": ",".join(map(str, indices)),
        "nodes": "1",
        "ntasks": "1",
        "cpus-per-task": str(config.collector.cpus),
        "mem": f"{megabytes}M" if not partition or partition.megabytes > 1 else None,
        **common(run.log("collector-array"), launch.cwd),
    }
    return Script(
        overlay(ours, overlay(shared, given)),
        launch.site.setup,
        python_module("hpcrl.platforms.slurm.array_task", run.path),
    )


def common(log: Path, cwd: str) -> Directives:
    """Returns the directives that the main job and the collectors' array both have."""
    return {"requeue": True, "chdir": cwd, "output": _pattern(log), "open-mode": "append"}


def _pattern(path: Path) -> str:
    """Escapes a path for --output, in which Slurm expands `%`."""
    return str(path).replace("%", "%%")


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


def partition_of(
    given: Directives, resources: Directives | None = None
) -> tuple[Partition | None, int | None]:
    """Returns the job's partition, or None on a machine without Slurm, and its time limit in seconds.

    If `given` names none, a plugin of the site may choose it by the `resources` that the job asks for.
    """
    limit = parse_time(str(given.get("time") or 0))
    trial = Script(overlay(resources or {}, given), (), ["true"])
    if trial.cluster and ("," in trial.cluster or trial.cluster == "all"):
        raise InputError(
            f"A run needs one cluster, not {trial.cluster!r}. Name it with --sbatch clusters=NAME."
        )
    if not commands.has_slurm():
        return None, limit
    partition = commands.partition(
        str(given.get("partition") or "") or trial.routed_partition(), trial.cluster
    )
    if limit and partition.max_seconds and limit > partition.max_seconds and not given.get("qos"):
        raise InputError(
            f"Partition {partition.name} allows {format_time(partition.max_seconds)} at most. Ask for "
            "no more: the run continues by itself in the next job."
        )
    return partition, limit if given.get("time") else partition.default_seconds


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
