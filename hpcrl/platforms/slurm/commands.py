"""Holds wrappers that run Slurm's commands and parse their output. None needs Slurm's accounting."""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from hpcrl.core.errors import InputError, RunError
from hpcrl.core.retry import Retry
from hpcrl.placement import Node
from hpcrl.platforms.slurm.sbatch_options import parse_time

T = TypeVar("T")

_SECONDS = 60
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
# Environment variables with these prefixes would filter or reformat the commands' output.
_PREFERENCES = ("SQUEUE_", "SINFO_", "SCANCEL_", "SLURM_TIME_FORMAT")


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


class Partition(NamedTuple):
    """A Slurm partition. Its cores, GPUs and memory are the most that any one of its nodes has."""

    name: str
    nodes: int
    cpus: int
    gpus: int
    megabytes: int
    default_seconds: int | None
    max_seconds: int | None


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


def own_restarts() -> int:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def call(*command: str) -> str:
    """Runs a Slurm command and returns its output. Raises `RunError` if it fails or times out."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_PREFERENCES)}
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=_SECONDS,
            start_new_session=True,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(f"{command[0]} failed: {error}") from None
    if done.returncode:
        raise RunError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def with_retries(question: Callable[[], T], seconds: float) -> T:
    """Returns the result of `question`, and retries it for up to `seconds` if it raises `RunError`.

    A busy Slurm controller drops some requests, and that must not end a run.
    """
    for _ in Retry(0.2).attempts(seconds, longest_pause=15.0):
        try:
            return question()
        except RunError as error:
            if "Invalid job id" in str(refusal := error):
                break
    raise refusal


def _queue(*selection: str) -> list[Job]:
    columns = "JobArrayID:|,JobID:|,State:|,PreemptTime:|,RestartCnt:|,TimeLeft:|,Reason:|"
    try:
        listing = call(
            "squeue", "--noheader", "--all", "--array", "--states=all", f"--Format={columns}", *selection
        )
    except RunError as error:
        if "Invalid job id" not in str(error):  # which only means that Slurm has forgotten it
            raise
        listing = ""
    found = []
    for line in listing.splitlines():
        job_id, number, state, preempted, restarts, left, reason = map(str.strip, line.split("|")[:7])
        reason, seconds = reason * (reason != "None"), (parse_time(left) or 0) if left[:1].isdigit() else None
        found.append(Job(job_id, number, state, reason, preempted[:1].isdigit(), int(restarts), seconds))
    return found


def jobs(ids: Sequence[str]) -> list[Job]:
    return _queue(f"--jobs={','.join(ids)}") if ids else []


def job(job_id: str) -> Job | None:
    return next(iter(jobs([job_id])), None)


def settings(job_id: str) -> dict[str, str | None]:
    """Returns the directives of a job that do not follow from a run's config, such as its partition."""
    line = call("squeue", "--noheader", "--all", f"--jobs={job_id}", "--format=%P|%l|%a|%q|%f").strip()
    values = [None if value in ("", "(null)", "N/A", "NOT_SET") else value for value in line.split("|", 4)]
    return dict(zip(("partition", "time", "account", "qos", "constraint"), values, strict=False))


def jobs_named(name: str) -> list[Job]:
    return _queue(f"--name={name}", f"--user={os.getuid()}")


def cancel(ids: Sequence[str], *options: str) -> None:
    """Runs scancel on the jobs or steps. Errors are ignored, as a job may have ended already."""
    if ids:
        with contextlib.suppress(RunError):
            call("scancel", *options, *ids)


def cancel_named(name: str, *options: str) -> None:
    with contextlib.suppress(RunError):
        call("scancel", f"--name={name}", f"--user={os.getuid()}", *options)


def steps_named(job_id: str, prefix: str) -> list[str]:
    lines = call("squeue", "--noheader", "--steps", f"--jobs={job_id}", "--format=%i|%j").splitlines()
    return [step for step, _, name in (line.partition("|") for line in lines) if name.startswith(prefix)]


def host_names(hostlist: str) -> list[str]:
    return call("scontrol", "show", "hostnames", hostlist).split()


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
        call("scontrol", "--details", "show", "job", job_id),
        re.M,
    ):
        nodes += [Node(name, _count_ids(cpus), count_gpus(gres)) for name in host_names(hosts)]
    if not nodes:
        raise InputError(f"SLURM_JOB_ID is {job_id}, but that job holds no nodes. Unset it to train here.")
    return nodes


def partition(names: str | None) -> Partition:
    """Describes a comma-separated list of partitions as one, or the default partition if none is named."""
    try:
        listing = call("sinfo", "--noheader", "--all", "--exact", "--format=%P|%D|%c|%G|%m|%L|%l")
    except RunError as error:
        raise InputError(f"{error}\nSlurm does not answer. Try again, or ask your site.") from None
    rows = [line.split("|") for line in listing.splitlines()]
    known = list(dict.fromkeys(row[0].rstrip("*") for row in rows))
    wanted = names.split(",") if names else [row[0][:-1] for row in rows if row[0].endswith("*")][:1]
    if not wanted or set(wanted) - set(known):
        found = f"There is no partition {names!r}" if names else "This cluster has no default partition"
        raise InputError(f"{found}. Choose one of: {', '.join(known)}.")
    rows = [row for row in rows if row[0].rstrip("*") in wanted]
    limits = [[parse_time(text) if text[:1].isdigit() else None for text in row[5:7]] for row in rows]
    longest = None if any(limit is None for _, limit in limits) else max(limit or 0 for _, limit in limits)
    return Partition(
        name=",".join(wanted),
        nodes=sum(int(row[1]) for row in rows),
        cpus=max(int(row[2].rstrip("+")) for row in rows),
        gpus=max(count_gpus(row[3]) for row in rows),
        megabytes=max(int(row[4].rstrip("+")) for row in rows),
        default_seconds=limits[0][0] or limits[0][1],
        max_seconds=longest,
    )


def mpi_plugins() -> list[str]:
    done = subprocess.run(
        ["srun", "--mpi=list"], capture_output=True, text=True, timeout=_SECONDS, check=False
    )
    return list(dict.fromkeys(re.findall(r"\b(?:none|pmi2|pmix\w*|cray_\w+)\b", done.stdout + done.stderr)))


def is_batch_job() -> bool:
    return os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
