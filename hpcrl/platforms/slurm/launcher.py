"""Holds the launcher that runs inside a Slurm allocation."""

import contextlib
import os
import signal
import time

from hpcrl.config import Config
from hpcrl.core.errors import InputError, RunError
from hpcrl.core.processes import kill_tree
from hpcrl.placement import Node, Plan, Unit, transform
from hpcrl.platforms import mpi_library
from hpcrl.platforms.child_process import Child, kill_leftovers, python_of, reap
from hpcrl.platforms.slurm import commands
from hpcrl.platforms.slurm.collector_array import CollectorArray
from hpcrl.platforms.slurm.step_command import step_command
from hpcrl.runtime.coordinator.launcher import Handle, Launcher
from hpcrl.store.record import Record, State
from hpcrl.store.rundir import RunDir

_KILL_SECONDS = 5.0


class Step(Child):
    """One attempt of a unit, run as a Slurm job step."""

    _kill_at: float | None = None

    def kill(self) -> None:
        """Sends SIGTERM to srun, which then kills its tasks on every node."""
        if self.poll() is None and self._kill_at is None:
            self._kill_at = time.monotonic() + _KILL_SECONDS
            self.process.terminate()
            self.process.send_signal(signal.SIGCONT)

    def poll(self) -> str | None:
        if self._kill_at and time.monotonic() > self._kill_at and self.process.poll() is None:
            kill_tree(self.process.pid)
        return super().poll()


class SlurmLauncher(Launcher):
    """Implements `Launcher` for Slurm. Each unit is a job step, or an array task if it is elastic."""

    def __init__(self, run: RunDir, job_id: str, array: CollectorArray | None) -> None:
        self._run = run
        self._job_id = job_id
        self._array = array
        self._steps: list[Child] = []
        self._method = "auto"
        self._nodes: list[Node] = []
        self._environment = dict(os.environ)  # submitit empties the real one while the array is submitted
        self._python = python_of(run.identity().launch.site)

    @property
    def _prefix(self) -> str:
        return f"hpcrl-{self._run.identity().id}-"

    def plan(self, config: Config) -> Plan:
        self._method = config.cluster.mpi
        patience = config.coordinator.start_seconds / 2
        self._nodes = self._nodes or commands.with_retries(
            lambda: commands.allocation(self._job_id), patience
        )
        return transform(config, self._nodes, "slurm", elastic=self._array is not None)

    def clear(self, earlier: Record) -> None:
        kill_leftovers(earlier)
        with contextlib.suppress(RunError):
            commands.cancel(commands.steps_named(self._job_id, self._prefix), "--signal=KILL")

    def start(self, unit: Unit, generation: int, attempt: int) -> Handle:
        if self._array and unit.elastic:
            return self._array.want(unit.slots[0].index)
        method = self._mpi_method() if len(unit.slots) > 1 else "none"
        prefix, environment = step_command(
            self._prefix + unit.name,
            unit.hosts,
            len(unit.slots),
            method,
            self._python,
            self._environment,
            gpus=unit.kind in ("learner", "inference"),
        )
        step = Step(self._run, unit, generation, attempt, prefix, environment)
        self._steps = [*(other for other in self._steps if other.poll() is None), step]
        return step

    def _mpi_method(self) -> str:
        if self._method == "mpiexec":
            return self._method
        offered = commands.mpi_plugins()
        if self._method == "auto":
            suited = "pmix" if mpi_library.family(self._python) == "openmpi" else "pmi2"
            return suited if suited in offered else "mpiexec"
        if self._method not in offered:
            raise InputError(
                f"cluster.mpi is {self._method!r}, which srun does not offer. "
                f"Choose auto, mpiexec, or one of: {', '.join(offered)}."
            )
        return self._method

    def release(self, unit: Unit) -> None:
        if self._array and unit.elastic:
            self._array.release(unit.slots[0].index)

    def job_ids(self) -> list[str]:
        return [self._job_id, *(self._array.job_ids if self._array else [])]

    def is_ending(self) -> bool:
        try:
            job = commands.with_retries(lambda: commands.job(self._job_id), 5)
        except RunError:
            return False
        return job is None or job.state != "RUNNING" or job.preempted

    def interruption(self, cause: signal.Signals | None) -> tuple[State, str]:
        """Returns "pending" unless the user interrupted the run. `BatchJob` then decides if it goes on."""
        state, reason = super().interruption(cause)
        return state if cause in (signal.SIGINT, signal.SIGHUP) else "pending", reason

    def close(self, *, run_goes_on: bool) -> None:
        if self._array:
            self._array.close(run_goes_on=run_goes_on)
        reap(self._steps)
