"""Holds wrappers that run Slurm's commands and parse their output. None needs Slurm's accounting."""

import contextlib
import os
import re
import shutil
from collections.abc import Sequence
from typing import NamedTuple

import psutil

from hpcrl.core.errors import InputError, RunError
from hpcrl.placement import Node
from hpcrl.platforms.slurm import calls
from hpcrl.platforms.slurm.calls import CALL_SECONDS, NoAnswer
from hpcrl.platforms.slurm.sbatch_options import parse_time

_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}


class Job(NamedTuple):
    """A job or an array task, as squeue lists it."""

    id: str  # such as 12, or 12_3 for an array task
    number: str  # the plain job number, which an array task also has
    state: str
    reason: str
    preempted: bool
    restarts: int
    seconds_left: int | None

    @property
    def is_live(self) -> bool:
        return self.state not in _ENDED

    @property
    def site_cause(self) -> str | None:
        """Returns why the cluster has ended the job or is ending it, if it is."""
        if self.preempted or self.state == "PREEMPTED":
            return "preemption"
        if self.reason == "TimeLimit" or self.state == "TIMEOUT":
            return "the wall limit"
        return (
            "a node's failure"
            if self.reason == "NodeDown" or self.state in ("NODE_FAIL", "BOOT_FAIL")
            else None
        )


class MemoryRule(NamedTuple):
    """So many megabytes for each CPU, GPU or node of a job. With 0 megabytes, there is no such rule."""

    megabytes: int = 0
    per: str = "Node"

    def of_node(self, cpus: int, gpus: int) -> int:
        return self.megabytes * {"CPU": cpus, "GPU": gpus, "Node": 1}[self.per]


class Partition(NamedTuple):
    """A Slurm partition. Its cores, GPUs and memory are the most that a job can get on one of its nodes."""

    name: str
    nodes: int
    cpus: int
    gpus: int
    megabytes: int  # 1: memory is not tracked
    default_seconds: int | None
    max_seconds: int | None
    hostlist: str  # its nodes, as in gpu[1-8]
    examples: str = ""  # one node of each kind
    default_memory: MemoryRule = MemoryRule()  # of a job that asks for none
    default_gpu_memory: MemoryRule = MemoryRule()  # which takes its place in a job with GPUs
    max_megabytes_per_cpu: int = 0  # a job that asks for more gets more cores
    whole_nodes: bool = False
    billing_weights: str = ""  # as in CPU=1.0,Mem=0.25G,GRES/gpu=2
    bills_the_largest: bool = False  # of the weighted resources, and not their sum


def has_slurm() -> bool:
    return shutil.which("sbatch") is not None


def require_slurm() -> None:
    if missing := [name for name in ("sbatch", "srun", "squeue", "sinfo") if not shutil.which(name)]:
        raise InputError(
            f"There is no {missing[0]} on PATH. Submit from a login node, or train here with `hpcrl run`."
        )


def own_job_id() -> str | None:
    """Returns the id of the job that this process is in, or None outside a job.

    An array task's id has the form 12_3, because one task shares its plain number with the whole array.
    """
    if "SLURM_JOB_ID" not in os.environ or not shutil.which("srun"):
        return None
    array, index = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    return f"{array}_{index}" if array and index else os.environ["SLURM_JOB_ID"]


def cluster_name() -> str | None:
    """Returns the name of the cluster that this machine belongs to."""
    found = re.search(r"^ClusterName\s*= (\S+)", calls.run("scontrol", "show", "config").stdout, re.M)
    return found[1] if found else None


def own_restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def _queue(*selection: str, cluster: str | None = None, seconds: float = CALL_SECONDS) -> list[Job]:
    columns = "JobArrayID:|,JobID:|,State:|,PreemptTime:|,RestartCnt:|,TimeLeft:|,Reason:|"
    options = ["--noheader", "--all", "--array", "--states=all", f"--Format={columns}"]
    try:
        listing = calls.lines("squeue", *options, *selection, cluster=cluster, seconds=seconds)
    except RunError as error:
        if "Invalid job id" not in str(error):  # which only means that Slurm has forgotten it
            raise
        listing = []
    found = []
    for line in listing:
        job_id, number, state, preempted, restarts, left, reason = map(str.strip, line.split("|")[:7])
        reason, time_left = (
            reason * (reason != "None"),
            (parse_time(left) or 0) if left[:1].isdigit() else None,
        )
        found.append(Job(job_id, number, state, reason, preempted[:1].isdigit(), int(restarts), time_left))
    return found


def jobs(ids: Sequence[str], cluster: str | None = None) -> list[Job]:
    """Returns the entries of the jobs. Of several jobs, it returns only this user's.

    Given several ids and no user, squeue would make the controller send every job of the cluster.
    """
    user = [f"--user={os.getuid()}"] if len(ids) > 1 else []
    return _queue(f"--jobs={','.join(ids)}", *user, cluster=cluster) if ids else []


def job(job_id: str, cluster: str | None = None, seconds: float = CALL_SECONDS) -> Job | None:
    return next(iter(_queue(f"--jobs={job_id}", cluster=cluster, seconds=seconds)), None)


def settings(job_id: str, cluster: str | None = None) -> dict[str, str | None]:
    """Returns the directives of a job that do not follow from a run's config, such as its partition."""
    options = ["--noheader", "--all", f"--jobs={job_id}", "--format=%P\t%l\t%a\t%q\t%j\t%f"]
    line = "".join(calls.lines("squeue", *options, cluster=cluster))
    values = [None if value in ("", "(null)", "N/A", "NOT_SET") else value for value in line.split("\t")]
    return dict(zip(("partition", "time", "account", "qos", "job-name", "constraint"), values, strict=False))


def batch_script(job_id: str, cluster: str | None = None) -> str:
    """Returns the script of a job, or "" if the job is gone, has none, or is another user's."""
    try:
        found = job(job_id, cluster)  # scontrol takes only an array task's plain number
        if found is None:
            return ""
        return calls.run("scontrol", "write", "batch_script", found.number, "-", cluster=cluster).stdout
    except NoAnswer:
        raise
    except RunError:
        return ""


def jobs_named(name: str, cluster: str | None = None) -> list[Job]:
    return _queue(f"--name={name}", f"--user={os.getuid()}", cluster=cluster)


def job_of_script(folder: str, cluster: str | None) -> str | None:
    """Returns the id of this user's job whose script was in `folder`, if there is one."""
    options = ["--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%F|%o"]
    rows = (line.partition("|") for line in calls.lines("squeue", *options, cluster=cluster))
    return next((job_id for job_id, _, script in rows if script.startswith(folder + os.sep)), None)


def cancel(ids: Sequence[str], *options: str, cluster: str | None = None) -> None:
    """Runs scancel on the jobs or steps. It raises only `NoAnswer`, as a job may have ended already."""
    try:
        if ids:
            calls.run("scancel", *options, *ids, cluster=cluster)
    except NoAnswer:
        raise
    except RunError:
        pass


def cancel_named(name: str, *options: str, cluster: str | None = None) -> None:
    """Tries once to cancel the jobs of that name. Those that it misses end by themselves."""
    with contextlib.suppress(RunError):
        calls.run("scancel", f"--name={name}", f"--user={os.getuid()}", *options, cluster=cluster)


def steps_named(job_id: str, prefix: str) -> list[str]:
    lines = calls.lines("squeue", "--noheader", "--steps", f"--jobs={job_id}", "--format=%i|%j")
    return [step for step, _, name in (line.partition("|") for line in lines) if name.startswith(prefix)]


def host_names(hostlist: str) -> list[str]:
    return calls.lines("scontrol", "show", "hostnames", hostlist)


def _count_ids(ranges: str) -> int:
    return sum(int(last or first) - int(first) + 1 for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges))


def count_gpus(gres: str) -> int:
    """Returns the number of GPUs in a GRES string such as `gpu:a100:4(S:0-1),shard:8` or `gpu(IDX:0-1,3)`."""
    total = 0
    for name, detail in re.findall(r"(?:^|,)(?:gres[:/])?(gpu(?::[^,(]*)?)(\([^)]*\))?(?=,|$)", gres):
        last = name.rpartition(":")[2]
        if last.isdigit():
            total += int(last)
        elif "IDX:" in detail:
            total += _count_ids(detail)
        else:
            total += 1
    return total


def allocation(job_id: str) -> list[Node]:
    """Returns the job's nodes, in Slurm's order."""
    nodes = []
    for hosts, cpus, gres in re.findall(
        r"^\s+Nodes=(\S+) CPU_IDs=(\S+).*?GRES(?:_IDX)?=(\S*)",
        calls.run("scontrol", "--details", "show", "job", job_id).stdout,
        re.M,
    ):
        nodes += [Node(name, _count_ids(cpus), count_gpus(gres)) for name in host_names(hosts)]
    if not nodes:
        raise InputError(f"SLURM_JOB_ID is {job_id}, but that job holds no nodes. Unset it to train here.")
    return nodes


def partition(names: str | None, cluster: str | None = None) -> Partition:
    """Returns what sinfo says of a comma-separated list of partitions, or of the default partition."""
    options = ["--noheader", "--all", "--exact", "--format=%P|%D|%c|%G|%m|%L|%l|%N"]
    try:
        rows = [line.split("|") for line in calls.lines("sinfo", *options, cluster=cluster)]
    except NoAnswer:
        raise
    except RunError as error:
        raise InputError(f"{error}\nCheck Slurm's settings in your environment, or ask your site.") from None
    known = list(dict.fromkeys(row[0].rstrip("*") for row in rows))
    wanted = names.split(",") if names else [row[0][:-1] for row in rows if row[0].endswith("*")][:1]
    if not wanted or set(wanted) - set(known):
        found = f"There is no partition {names!r}" if names else "This cluster has no default partition"
        raise InputError(f"{found}. Choose one of: {', '.join(known)}.")
    rows = [row for row in rows if row[0].rstrip("*") in wanted]
    limits = [[parse_time(text) if text[:1].isdigit() else None for text in row[5:7]] for row in rows]
    longest = None if any(limit is None for _, limit in limits) else max(limit or 0 for _, limit in limits)
    firsts = (re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", row[7]).partition(",")[0] for row in rows if row[7])
    return Partition(
        name=",".join(wanted),
        nodes=sum(int(row[1]) for row in rows),
        cpus=max(int(row[2].rstrip("+")) for row in rows),
        gpus=max(count_gpus(row[3]) for row in rows),
        megabytes=max(int(row[4].rstrip("+")) for row in rows),
        default_seconds=limits[0][0] or limits[0][1],
        max_seconds=longest,
        hostlist=",".join(row[7] for row in rows if row[7]),
        examples=",".join(dict.fromkeys(firsts)),
    )


def has_unasked_gpus(job_id: str) -> bool:
    """Says whether the job holds GPUs only for being exclusive. A step must ask for those itself."""
    text = calls.run("scontrol", "--details", "show", "job", job_id).stdout
    asked = {
        per: count_gpus(gres.replace("=", ":")) for per, gres in re.findall(r"\bTresPer(\w+)=(\S+)", text)
    }
    if asked.get("Task") or asked.get("Socket"):  # the user hands them out
        return False
    held = re.search(r"\bJOB_GRES=(\S*)", text)
    nodes = re.search(r"\bNumNodes=([0-9]+)", text)
    named = max(asked.get("Job", 0), asked.get("Node", 0) * int(nodes[1] if nodes else 1))
    return count_gpus(held[1] if held else "") > named


def mpi_plugins() -> list[str]:
    """Returns the values that srun's --mpi takes. It lists one on a line, and then PMIx's versions."""
    done = calls.run("srun", "--mpi=list")
    lists = re.findall(r"^(?:srun:|.*versions available:)?\s*([\w,]+) *$", done.stdout + done.stderr, re.M)
    return list(dict.fromkeys(name for one in lists for name in one.split(",")))


def is_batch_job() -> bool:
    return os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ


def depth_in_job() -> int | None:
    """Returns 0 if this process is a batch job's script, 1 if it is the script's child, and so on."""
    names = [parent.name() for parent in psutil.Process().parents()]
    return next((depth for depth, name in enumerate(names) if name.startswith("slurmstepd")), None)
