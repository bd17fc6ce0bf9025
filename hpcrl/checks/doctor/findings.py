"""This module holds the doctor's findings and the function that runs a probe in other processes."""

import json
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from hpcrl.config.fields import merged
from hpcrl.core.processes import describe_exit, kill_tree
from hpcrl.platforms.child_process import THREAD_DEFAULTS, python_module

MARK = "hpcrl-probe "  # marks a probe's answer in output that launchers and libraries also write to
SHARE_A_FOLDER = (
    "Work in a folder that all nodes mount, such as your home or scratch space, and keep runs there."
)


class Finding(Struct, frozen=True):
    """A finding is the result of one check, with the fix if the check did not pass."""

    check: str
    verdict: Literal["ok", "note", "failed"]
    detail: str
    fix: str = ""


class Report(Struct):
    """A report collects the findings of all checks."""

    findings: list[Finding] = []
    profile: dict[str, Any] = {}  # the settings that were found to work. None removes one.

    def add(self, check: str, passed: bool, detail: str, fix: str, *, vital: bool = True) -> None:
        """Adds a finding. A failed check that is not `vital` is only a note, and does not fail the report."""
        verdict: Literal["ok", "note", "failed"] = "ok" if passed else "failed" if vital else "note"
        self.findings.append(Finding(check, verdict, detail, "" if passed else fix))

    def set(self, *keys: str, value: object) -> None:
        """Records a setting for the profile, under the names of its tables and its own."""
        table = self.profile
        for key in keys[:-1]:
            table = table.setdefault(key, {})
        table[keys[-1]] = value

    def include(self, other: "Report") -> None:
        self.findings += other.findings
        self.profile = merged(self.profile, other.profile)

    @property
    def passed(self) -> bool:
        return all(finding.verdict != "failed" for finding in self.findings)


def probe(
    prefix: Sequence[str],
    python: Sequence[str],
    environment: Mapping[str, str],
    *arguments: object,
    seconds: float = 180,
) -> tuple[list[dict[str, Any]], str]:
    """Runs a function of `probes.py` under the launcher command `prefix`, for at most `seconds`.

    `arguments` are the function's name and its arguments. Returns each process's answer and an error message,
    which is empty on success.
    """
    try:
        process = subprocess.Popen(
            [*prefix, *python_module("hpcrl.checks.doctor.probes", *arguments, python=python)],
            env={**THREAD_DEFAULTS, **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except OSError as error:
        return [], str(error)
    try:
        lines = process.communicate(timeout=seconds)[0].splitlines()
    except subprocess.TimeoutExpired:
        kill_tree(process.pid)
        process.wait()
        return [], f"no answer within {seconds:g} s"
    answers = [json.JSONDecoder().raw_decode(part)[0] for line in lines for part in line.split(MARK)[1:]]
    words = [
        line.strip()
        for line in lines
        if MARK not in line and line.strip(" -*") and not line.startswith(("srun:", "slurmstepd"))
    ]
    return (
        answers,
        f"{describe_exit(process.returncode)}: {(words or lines or [''])[-1][:200]}"
        if process.returncode
        else "",
    )
