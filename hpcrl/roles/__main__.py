"""Runs a role for a launcher: `python -m hpcrl.roles RUN UNIT GENERATION ATTEMPT [START_MODE]`."""

import sys
from pathlib import Path

from hpcrl.core.processes import exit_with_children
from hpcrl.roles.role_main import RoleProcess, StartMode
from hpcrl.store.rundir import RunDir


def main(run: str, unit: str, generation: str, attempt: str, mode: StartMode = "launched") -> None:
    exit_with_children(RoleProcess(RunDir(Path(run)), unit, int(generation), int(attempt), mode).serve())


if __name__ == "__main__":
    main(*sys.argv[1:])  # type: ignore[arg-type]
