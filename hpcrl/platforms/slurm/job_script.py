"""Defines `Script`, an sbatch script that can be printed, or submitted through submitit."""

import os
import re
import shlex
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from hpcrl.core.errors import InputError, RunError
from hpcrl.platforms.slurm import commands
from hpcrl.store.identity import Directives

_submitting = threading.Lock()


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

    def submit(self) -> str:
        """Submits the script and returns the job's id."""
        import submitit

        text = self.text()

        class Executor(submitit.SlurmExecutor):
            """An executor that submits hpcrl's script in place of submitit's own.

            submitit's script unpickles a function, and its signal handling would lose checkpoints.
            """

            def _make_submission_file_text(self, command: str, uid: str) -> str:
                return text

        conf = os.environ.get("SLURM_CONF")
        with _submitting, tempfile.TemporaryDirectory() as folder, submitit.helpers.clean_env():
            if conf:  # clean_env drops it with the variables of an enclosing job
                os.environ["SLURM_CONF"] = conf
            try:
                return str(Executor(folder)._submit_command("").job_id)
            except submitit.core.utils.UncompletedJobError as error:
                raise RunError(f"Slurm refused the job: {error}") from None
