"""Holds the code that runs roles as child processes, directly or through mpiexec or srun."""

import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from hpcrl.core.processes import describe_exit, find, kill_group, kill_tree
from hpcrl.core.retry import Retry
from hpcrl.placement import Unit
from hpcrl.runtime.coordinator.launcher import Handle
from hpcrl.store.identity import Site
from hpcrl.store.record import Record
from hpcrl.store.rundir import RunDir

_REAP_SECONDS = 15.0
# A role raises its own thread count, from the plan. Left alone, each library would start one for every core.
THREAD_DEFAULTS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


def python_of(site: Site, *, set_up: bool = False) -> tuple[str, ...]:
    """Returns the command that starts a role's Python.

    With `set_up`, the command first runs the site's setup lines, which is needed outside a job.
    """
    python = (*site.wrapper, site.python or ("python3" if site.wrapper else sys.executable))
    if set_up and site.setup:
        return ("bash", "-c", "\n".join(["set -e", *site.setup, 'exec "$@"']), "setup", *python)
    return python


def python_module(name: str, *arguments: object, python: Sequence[str] = (sys.executable,)) -> list[str]:
    """Returns the command that runs a module with `python -m`."""
    # -P keeps the working directory off sys.path, so that it cannot shadow the run's frozen code.
    return [*python, "-P", "-u", "-m", name, *map(str, arguments)]


def role_command(run: RunDir, unit: Unit, generation: int, attempt: int, python: Sequence[str]) -> list[str]:
    return python_module("hpcrl.roles", run.path, unit.name, generation, attempt, python=python)


def attempt_from_time() -> int:
    """Returns an attempt number for a role that the coordinator does not start.

    The number is the time in milliseconds, so it is higher than any earlier one.
    """
    return time.time_ns() // 10**6


class Child(Handle):
    """One attempt of a unit, run as a child process. `prefix` is the mpiexec or srun command, if any."""

    def __init__(
        self,
        run: RunDir,
        unit: Unit,
        generation: int,
        attempt: int,
        prefix: Sequence[str],
        environment: Mapping[str, str],
    ) -> None:
        super().__init__()
        command = [
            *prefix,
            *role_command(run, unit, generation, attempt, python_of(run.identity().launch.site)),
        ]
        with run.fence(generation).guarding(run.logs), run.unit_log(unit).open("ab") as log:
            self.process = subprocess.Popen(
                command,
                env={**THREAD_DEFAULTS, **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the coordinator, which then saves
            )

    def poll(self) -> str | None:
        if self.process.returncode is None and self.process.poll() is not None:
            kill_group(self.process.pid)  # ends what the role left behind, such as an env's server
        return None if self.process.returncode is None else describe_exit(self.process.returncode)

    def kill(self) -> None:
        if self.poll() is None:
            kill_tree(self.process.pid)


def reap(children: Sequence[Child]) -> None:
    """Kills the children and waits a limited time for them to exit."""
    for child in children:
        child.kill()
    for _ in Retry(0.01).attempts(_REAP_SECONDS):
        if None not in [child.poll() for child in children]:
            return


def kill_leftovers(record: Record, *, coordinator: bool = False) -> None:
    """Kills the record's roles that still run on this host. The coordinator is spared by default."""
    for role in record.roles:
        if (coordinator or role.kind != "coordinator") and find(role):
            kill_tree(role.pid)
