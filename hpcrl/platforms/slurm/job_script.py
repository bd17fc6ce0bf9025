"""Defines `Script`, an sbatch script that can be printed, or submitted through submitit."""

import contextlib
import functools
import io
import os
import re
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hpcrl.core.errors import InputError, RunError
from hpcrl.platforms.slurm import calls, commands
from hpcrl.platforms.visible_gpus import are_allocated
from hpcrl.store.identity import Directives, SlurmOptions

# A new job must not inherit these from an enclosing one. SBATCH_* would also override the directives.
_OF_A_JOB = re.compile(
    r"(SLURM_(?!CONF|JWT)|SLURMD_|SRUN_|SBATCH_|SUBMITIT_).*|MASTER_(ADDR|PORT)|(LOCAL_)?(RANK|WORLD_SIZE)"
)
_OF_ITS_GPUS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")


@dataclass(frozen=True)
class Script:
    """An sbatch script: its directives, the site's setup lines and the command that it runs."""

    directives: Directives
    setup: Sequence[str]
    command: list[str]

    def __post_init__(self) -> None:
        for key, value in self.directives.items():
            if isinstance(value, str) and any(c == "\\" or ord(c) < 32 for c in value):
                raise InputError(
                    f"Slurm cannot take a backslash or a line break in --{key}={value!r}. Remove it."
                )

    def text(self) -> str:
        lines = ["#!/bin/bash"]
        for key, value in self.directives.items():
            if value is not None:
                lines.append(f"#SBATCH --{key}" + ("" if value is True else f"={shlex.quote(str(value))}"))
        lines += ["", "set -e", *self.setup] if self.setup else []
        # With exec, the signal that warns of the wall limit reaches Python. It would kill a shell.
        return "\n".join([*lines, "", f"exec {shlex.join(self.command)}", ""])

    def shape(self) -> tuple:
        """Returns a key that is equal for jobs that can be tasks of one array."""
        alike = sorted(
            (key, str(value))
            for key, value in self.directives.items()
            if key not in ("output", "mem", "job-name")
        )
        return (*alike, *self.setup)

    def size(self) -> tuple[int, int, int]:
        """Returns the total numbers of nodes, cores and GPUs that the job asks for."""

        def count(key: str) -> int:
            return int(match[0]) if (match := re.search(r"[0-9]+$", str(self.directives.get(key)))) else 0

        nodes, tasks = count("nodes") or 1, count("ntasks-per-node") or 1
        gres = commands.count_gpus(str(self.directives.get("gres") or ""))
        gpus = count("gpus") or nodes * (count("gpus-per-node") or gres or tasks * count("gpus-per-task"))
        return nodes, gpus * count("cpus-per-gpu") or nodes * tasks * (count("cpus-per-task") or 1), gpus

    @property
    def cluster(self) -> str | None:
        return SlurmOptions(directives=self.directives).cluster

    def routed_partition(self) -> str | None:
        """Returns the partition in which Slurm would put the job, or None if it would refuse the job."""
        return _routed_partition(self.text())

    def submit(self, patience: float = calls.COMMAND_PATIENCE) -> str:
        """Submits the script and returns the job's id. A silent Slurm is tried for `patience` seconds."""
        was_sent = False

        def once() -> str:
            nonlocal was_sent
            if was_sent and (job_id := commands.job_of_script(folder, self.cluster)):
                return job_id  # only the answer was lost
            was_sent = True
            return _sbatch(self.text(), folder)

        with tempfile.TemporaryDirectory() as made:
            folder = os.path.realpath(made)
            return calls.until_answered(once, patience)


def sbatch_command() -> list[str]:
    dropped = [*filter(_OF_A_JOB.fullmatch, os.environ), *(_OF_ITS_GPUS if are_allocated() else ())]
    return ["env", *(word for name in dropped for word in ("-u", name)), "sbatch"]


@functools.cache  # most runs of a sweep ask the same
def _routed_partition(script: str) -> str | None:
    try:
        answer = calls.run(*sbatch_command(), "--test-only", script=script).stderr
    except calls.NoAnswer:
        raise
    except RunError:
        return None
    return found[1] if (found := re.search(r" in partition (\S+)", answer)) else None


def _sbatch(script: str, folder: str) -> str:
    import submitit

    class Executor(submitit.SlurmExecutor):
        """An executor that submits hpcrl's script in place of submitit's own.

        submitit's script unpickles a function, and its signal handling would lose checkpoints.
        """

        def _make_submission_file_text(self, command: str, uid: str) -> str:
            return script

        def _make_submission_command(self, submission_file_path: Path) -> list[str]:
            return [*sbatch_command(), str(submission_file_path)]

    try:
        with contextlib.redirect_stderr(io.StringIO()):  # submitit would print a refusal as well as raise it
            return str(Executor(folder)._submit_command("").job_id)
    except submitit.core.utils.UncompletedJobError as error:
        raise calls.failure("sbatch", getattr(error.__cause__, "returncode", 1), str(error)) from None
