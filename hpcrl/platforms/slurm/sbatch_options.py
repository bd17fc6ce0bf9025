"""Holds the code that parses and merges sbatch directives, and Slurm's formats for times and sizes."""

import math
import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hpcrl.core.errors import InputError
from hpcrl.store.identity import Directives, SlurmOptions

Given = Mapping[str, str | int | bool | None]

MEMORY_DIRECTIVES = ("mem", "mem-per-cpu", "mem-per-gpu")
# Slurm refuses two directives of one set, so a later one replaces the others.
_EXCLUSIVE = (
    {"requeue", "no-requeue"},
    set(MEMORY_DIRECTIVES),
    {"gpus-per-node", "gres", "gpus", "gpus-per-task", "gpus-per-socket"},
    {"cpus-per-task", "cpus-per-gpu"},
)
# The variables that sbatch reads, without their prefix SBATCH_. Those for the job's output, signal, array
# and environment are left out, because a run depends on what hpcrl sets there.
_VARIABLES = (
    "ACCOUNT", "ACCTG_FREQ", "BATCH", "BURST_BUFFER", "CLUSTERS", "CONSTRAINT", "CONTAINER", "CORE_SPEC",
    "CPU_FREQ_REQ", "CPUS_PER_GPU", "DELAY_BOOT", "DISTRIBUTION", "EXCLUSIVE", "GPU_BIND", "GPU_FREQ", "GPUS",
    "GPUS_PER_NODE", "GPUS_PER_SOCKET", "GPUS_PER_TASK", "GRES", "GRES_FLAGS", "HINT", "JOB_NAME", "MEM_BIND",
    "MEM_PER_CPU", "MEM_PER_GPU", "MEM_PER_NODE", "NETWORK", "NO_REQUEUE", "OVERCOMMIT", "PARTITION",
    "PROFILE", "QOS", "REQ_SWITCH", "REQUEUE", "RESERVATION", "SEGMENT_SIZE", "SPREAD_JOB", "THREAD_SPEC",
    "THREADS_PER_CORE", "TIMELIMIT", "TRES_BIND", "TRES_PER_TASK", "USE_MIN_NODES", "WAIT_ALL_NODES", "WCKEY",
)  # fmt: skip
_IRREGULAR = {
    "BURST_BUFFER": "bb", "CPU_FREQ_REQ": "cpu-freq", "MEM_PER_NODE": "mem", "REQ_SWITCH": "switches",
    "SEGMENT_SIZE": "segment", "TIMELIMIT": "time",
}  # fmt: skip
_FLAGS = ("EXCLUSIVE", "NO_REQUEUE", "OVERCOMMIT", "REQUEUE", "SPREAD_JOB", "USE_MIN_NODES")
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}


def parse_time(text: str) -> int | None:
    """Returns a time limit in seconds, or None for no limit.

    It accepts Slurm's formats, and forms such as `24h`, `30m` or `1d12h`.
    """
    text = text.strip().lower()
    if text in ("infinite", "unlimited", "0"):
        return None
    if re.fullmatch(r"([0-9]{1,9}[dhms])+", text):
        return sum(int(number) * _UNITS[unit] for number, unit in re.findall(r"([0-9]+)(.)", text)) or None
    if not (match := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", text)):
        raise InputError(f"{text!r} is not a time. Write such as 24h, 30m, 12:00:00 or 2-00:00:00.")
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return (
        86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))
        or None
    )


def format_time(seconds: int | None) -> str:
    if seconds is None:
        return "UNLIMITED"
    return f"{seconds // 86400}-{seconds // 3600 % 24:02d}:{seconds // 60 % 60:02d}:{seconds % 60:02d}"


def parse_megabytes(text: str) -> int:
    """Returns the megabytes in a size such as `4000` (megabytes), `64G`, `1.5GB` or `2TiB`.

    As in Slurm, the units are powers of two.
    """
    if not (
        match := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,6})?) ?(?:([kmgt])(?:i?b)?)?", text.strip().lower())
    ):
        raise InputError(f"{text!r} is not a size. Write such as 4000M or 64G.")
    return math.ceil(float(match[1]) * 1024 ** ("kmgt".index(match[2] or "m") - 1))


def parse_directives(settings: Sequence[str] | None) -> Directives:
    """Parses command-line settings: KEY=VALUE sets a directive, KEY sets a flag, and KEY= removes one."""
    parts = [setting.partition("=") for setting in settings or ()]
    return {key: (value or None) if equals else True for key, equals, value in parts}


def checked(given: Given) -> Directives:
    """Validates directives, and returns them with names, times and sizes in the form that Slurm takes."""
    directives: Directives = {}
    for name, value in given.items():
        key = name.strip().removeprefix("--").replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]+", key):
            raise InputError(f"{name!r} is not an option of Slurm. Use its long name, as in mem=64G.")
        if key == "time" and not isinstance(value, bool | None):
            value = format_time(parse_time(str(value)))
        if key in (*MEMORY_DIRECTIVES, "tmp") and not isinstance(value, bool | None):
            value = f"{parse_megabytes(str(value))}M"
        directives[key] = value or None if isinstance(value, bool | None) else str(value)
    return directives


def as_flags(directives: Directives) -> list[str]:
    return [f"--{key}" + ("" if value is True else f"={value}") for key, value in directives.items() if value]


def from_environment(environment: Mapping[str, str]) -> Directives:
    """Returns the directives that variables such as SBATCH_ACCOUNT stand for."""
    directives: Directives = {}
    for variable, name in [
        ("SLURM_CLUSTERS", "CLUSTERS"),
        *((f"SBATCH_{name}", name) for name in _VARIABLES),
    ]:
        value = environment.get(variable)
        is_flag = name in _FLAGS and value not in (None, "user", "mcs", "topo")  # --exclusive may take these
        if is_flag or value:
            try:
                directives |= checked({_IRREGULAR.get(name, name.lower()): is_flag or value})
            except InputError as error:
                raise InputError(f"The environment variable {variable} is not valid: {error}") from None
    return directives


def overlay(earlier: Directives, later: Directives) -> Directives:
    """Returns `earlier` updated with `later`, without the directives that conflict with later ones."""

    # A --gres that names no GPUs, such as one for local disk, conflicts with nothing.
    def counts(key: str, value: object) -> bool:
        return bool(value) and (key != "gres" or "gpu" in str(value))

    chosen = {key for key, value in later.items() if counts(key, value)}
    dropped = {key for family in _EXCLUSIVE if family & chosen for key in family}
    return {
        key: value for key, value in earlier.items() if not (key in dropped and counts(key, value))
    } | later


def slurm_options(
    named: Given,
    sbatch: Given,
    collector_partition: str | None,
    collector_sbatch: Given,
    base: SlurmOptions | None = None,
) -> SlurmOptions:
    """Returns `base` updated with the given options.

    `named` holds flags such as --partition, where None means that the flag was not given.
    """
    base = base or SlurmOptions()
    directives = base.directives | checked({key: value for key, value in named.items() if value is not None})
    collectors = base.collector_directives
    if collector_partition is not None:
        collectors = {**(collectors or {}), "partition": collector_partition} if collector_partition else None
    if collector_sbatch and collectors is None:
        raise InputError(
            "--collector-sbatch is for the collectors' own job, so it needs --collector-partition."
        )
    return replace(
        base,
        directives=overlay(directives, checked(sbatch)),
        collector_directives=None if collectors is None else overlay(collectors, checked(collector_sbatch)),
    )
