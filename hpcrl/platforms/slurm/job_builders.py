"""Builds the script of each of a run's Slurm jobs."""

import os
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec.structs import replace

from hpcrl.config import Config
from hpcrl.core.errors import InputError
from hpcrl.platforms.child_process import python_module
from hpcrl.platforms.site_python import job_python
from hpcrl.platforms.slurm import commands, partitions, resources
from hpcrl.platforms.slurm.commands import Partition
from hpcrl.platforms.slurm.job_script import Script
from hpcrl.platforms.slurm.sbatch_options import format_time, overlay, parse_megabytes, parse_time
from hpcrl.search.space import largest_trial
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


def main_job(run: RunDir, config: Config, launch: Launch, bad_nodes: Sequence[str] = ()) -> Script:
    """Returns the script of a run's main job, which holds every role but the elastic collectors.

    It excludes the `bad_nodes` if the job can do without them.
    """
    options = launch.slurm or SlurmOptions()
    given, runs = options.directives, launch.packing.runs_at_once if launch.packing else 1
    if launch.packing and launch.packing.is_search:  # the job goes on with trials that are not yet drawn
        config = largest_trial(config)
    asked = resources.of_main_job(config, options, None, runs)
    partition, limit = partition_of(given, asked, options, wants_gpus=resources.takes_gpus(config))
    ours: Directives = {
        "job-name": config.name,
        **resources.of_main_job(config, options, partition, runs),
        "signal": f"B:USR2@{warning_seconds(limit)}",
        **common(run.log("job"), launch.cwd),
    }
    return training_job(avoiding(bad_nodes, resources.with_given(ours, given)), launch, run.path)


def training_job(directives: Directives, launch: Launch, *arguments: object) -> Script:
    """Returns a script that starts `batch_job` with the arguments."""
    return Script(
        directives, launch.site.setup, python_module(_BATCH_JOB, *arguments, python=job_python(launch.site))
    )


def avoiding(bad_nodes: Sequence[str], directives: Directives) -> Directives:
    """Returns the directives with the bad nodes added to `exclude`, unless the job could then never start."""
    if not bad_nodes or directives.get("exclude", "") is None:
        return directives
    if not (partition := partition_of(directives)[0]):
        return directives

    def listed(key: str) -> set[str]:
        return set(commands.host_names(str(directives[key]))) if directives.get(key) else set()

    usable = set(commands.host_names(partition.hostlist)) - listed("exclude")
    avoided = usable & set(bad_nodes) - listed("nodelist")
    if not avoided or len(usable - avoided) < Script(directives, (), []).size()[0]:
        return directives
    excluded = filter(None, [directives.get("exclude"), *sorted(avoided)])
    return directives | {"exclude": ",".join(map(str, excluded))}


def for_any_of(jobs: Sequence[Script], folder: Path) -> Directives:
    """Returns directives that suit each of the jobs, which are for one folder and differ only in size."""
    memory = [str(job.directives["mem"]) for job in jobs if job.directives.get("mem")]
    return {
        **max(jobs, key=lambda job: job.size()).directives,
        "mem": max(memory, key=parse_megabytes, default=None),
        "output": _pattern(folder / "job.log"),  # each coordinator switches to that run's own log
    }


def interactive(config: Config, options: SlurmOptions) -> Directives:
    """Returns the srun options for a serial run on one node, by default for up to an hour."""
    given = {key: value for key, value in options.directives.items() if key not in _ONLY_FOR_BATCH}
    partition, _ = partition_of(given, options=options, wants_gpus=resources.takes_gpus(config))
    assert partition
    given |= {"nodes": "1", "ntasks": "1", "ntasks-per-node": None}
    ours: Directives = {
        "job-name": f"debug-{config.name}",
        "time": format_time(min(3600, partition.max_seconds or 3600)),
        **resources.of_serial_run(config, replace(options, directives=given), partition),
    }
    return resources.with_given(ours, given)


def collector_array(run: RunDir, config: Config, launch: Launch, indices: Iterable[int]) -> Script:
    """Returns the script of a job array with one elastic collector for each of the indices."""
    options = launch.slurm or SlurmOptions()
    shared = {key: value for key, value in options.directives.items() if key in _SHARED_WITH_COLLECTORS}
    shared |= {"mem": None} if options.forbids_memory else {}
    given = options.collector_directives or {}
    partition, _ = partition_of({"clusters": options.cluster} | given, options=options)
    wanted = parse_time(str(shared.get("time") or 0))
    if partition and partition.max_seconds and (wanted or 0) > partition.max_seconds:
        shared["time"] = format_time(partition.max_seconds)
    given = overlay(shared, given)
    ours: Directives = {
        "job-name": array_name(run),
        "array": ",".join(map(str, indices)),
        "nodes": "1",
        "ntasks": "1",
        **resources.of_collector(config, replace(options, directives=given), partition),
        **common(run.log("collector-array"), launch.cwd),
    }
    return Script(
        resources.with_given(ours, given),
        launch.site.setup,
        python_module("hpcrl.platforms.slurm.array_task", run.path, python=job_python(launch.site)),
    )


def common(log: Path, cwd: str) -> Directives:
    """Returns the directives that the main job and the collectors' array both have."""
    return {"requeue": True, "chdir": cwd, "output": _pattern(log), "open-mode": "append"}


def _pattern(path: Path) -> str:
    """Escapes a path for --output, in which Slurm expands `%`."""
    return str(path).replace("%", "%%")


def partition_of(
    given: Directives,
    asked: Directives | None = None,
    options: SlurmOptions | None = None,
    *,
    wants_gpus: bool = False,
) -> tuple[Partition | None, int | None]:
    """Returns the job's partition, or None on a machine without Slurm, and its time limit in seconds.

    If `given` names none, a plugin of the site may choose it by the resources that the job has `asked` for.
    `options` hold what the profile says of partitions.
    """
    limit = parse_time(str(given.get("time") or 0))
    options, asked = replace(options or SlurmOptions(), directives=given), asked or {}
    trial = Script(resources.with_given(asked, given), (), ["true"])
    if trial.cluster and ("," in trial.cluster or trial.cluster == "all"):
        raise InputError(
            f"A run needs one cluster, not {trial.cluster!r}. Name it with --sbatch clusters=NAME."
        )
    if not commands.has_slurm():
        return None, limit
    names = str(given.get("partition") or "") or _routed(trial, asked, options, wants_gpus=wants_gpus)
    partition = partitions.describe(names, options)
    if limit and partition.max_seconds and limit > partition.max_seconds and not given.get("qos"):
        raise InputError(
            f"Partition {partition.name} allows {format_time(partition.max_seconds)} at most. Ask for "
            "no more: the run continues by itself in the next job."
        )
    return partition, limit if given.get("time") else partition.default_seconds


def _routed(trial: Script, asked: Directives, options: SlurmOptions, *, wants_gpus: bool) -> str | None:
    """Returns where the site would put the job, or else the same job with a GPU for each task.

    A site's GPU cluster may refuse the first. If the profile names a type of GPU, the second is tried first.
    """
    nodes, _, gpus = trial.size()
    if gpus or not wants_gpus:
        return trial.routed_partition()
    request = resources.gpu_request(int(str(asked.get("ntasks-per-node") or 1)), nodes, options, "")
    other = Script(resources.with_given(asked | {"gpus-per-node": request}, options.directives), (), ["true"])
    first, second = (other, trial) if partitions.facts_of(options, "").gpu_type else (trial, other)
    return first.routed_partition() or second.routed_partition()
