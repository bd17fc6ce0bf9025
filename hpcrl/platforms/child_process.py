"""Holds the code that runs roles as child processes, directly or through mpiexec or srun."""

import hashlib
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import TypeVar

from hpcrl.core.processes import describe_exit, find, kill_group, kill_marked, kill_tree
from hpcrl.core.retry import Retry
from hpcrl.placement import Unit
from hpcrl.platforms.site_python import python_of
from hpcrl.runtime.coordinator.launcher import Handle
from hpcrl.store.record import Record
from hpcrl.store.rundir import RunDir

_REAP_SECONDS = 15.0
MARK = "HPCRL_ATTEMPT"  # the variable that shows which attempt a process descends from
# A role raises its own thread count, from the plan. Left alone, each library would start one for every core.
THREAD_DEFAULTS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}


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


def _run_key(run: RunDir) -> str:
    return hashlib.sha256(bytes(run.path.resolve())).hexdigest()[:16]


def mark(run: RunDir, unit: Unit, generation: int, attempt: int) -> str:
    """Returns the value of `MARK` for one attempt."""
    return f"{_run_key(run)}/{generation}/{unit.name}/{attempt}"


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
        self.was_killed = False
        self.mark, self._log = mark(run, unit, generation, attempt), run.unit_log(unit)
        with run.fence(generation).guarding(run.logs), self._log.open("ab") as log:
            self._log_start, python = log.tell(), python_of(run.identity().launch.site)
            self.process = subprocess.Popen(
                [*prefix, *role_command(run, unit, generation, attempt, python)],
                env={**THREAD_DEFAULTS, **environment, MARK: self.mark},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the coordinator, which then saves
            )

    def poll(self) -> str | None:
        if self.ending is None and (status := self.process.poll()) is not None:
            kill_group(self.process.pid)
            self.ending = describe_exit(status)
        return self.ending

    def kill(self) -> None:
        if self.poll() is None:
            kill_tree(self.process.pid)
            self.was_killed = True


C = TypeVar("C", bound=Child)


class Children:
    """The attempts that one process has started. It kills what they leave behind, such as simulators."""

    def __init__(self) -> None:
        self._children: list[Child] = []

    def add(self, child: C) -> C:
        self._children.append(child)
        return child

    def sweep(self) -> None:
        """Kills what is left of the attempts that have ended. Call it before a start, to free their ports."""
        if ended := {child.mark for child in self._children if child.ending or child.was_killed}:
            kill_marked(MARK, ended.__contains__)
            self._children = [child for child in self._children if child.mark not in ended]

    def close(self) -> None:
        """Kills all attempts, and waits a limited time for them to exit."""
        reap(self._children)
        self.sweep()


def reap(handles: Sequence[Handle]) -> None:
    """Kills the attempts and waits a limited time for them to exit."""
    for handle in handles:
        handle.kill()
    for _ in Retry(0.01).attempts(_REAP_SECONDS):
        if None not in [handle.poll() for handle in handles]:
            return


def kill_leftovers(run: RunDir, record: Record, *, coordinator: bool = False) -> None:
    """Kills what the record's generation and earlier ones left on this host, by default not a coordinator."""
    for role in record.roles:
        if (coordinator or role.kind != "coordinator") and find(role):
            kill_tree(role.pid)
    earlier = re.compile(rf"{_run_key(run)}/([0-9]+)/")
    kill_marked(
        MARK, lambda value: bool((found := earlier.match(value)) and int(found[1]) <= record.generation)
    )
