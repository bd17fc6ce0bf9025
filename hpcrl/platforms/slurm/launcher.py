"""Holds the launcher that runs inside a Slurm allocation."""

import contextlib
import os
import signal

from hpcrl.config import Config
from hpcrl.core.errors import HpcrlError, RunError
from hpcrl.core.retry import Retry
from hpcrl.placement import WHOLE, Node, Plan, Share, Unit
from hpcrl.placement.sharing import transform_in_slot
from hpcrl.platforms.child_process import THREAD_DEFAULTS, Children, kill_leftovers, reap
from hpcrl.platforms.gpu_sharing import require_shareable
from hpcrl.platforms.job.queue import Assignment
from hpcrl.platforms.site_python import python_of
from hpcrl.platforms.slurm import calls, commands, job_end, scripts
from hpcrl.platforms.slurm.collector_array import CollectorArray
from hpcrl.platforms.slurm.role_steps import RoleSteps, is_in_node_step, mpi_method
from hpcrl.platforms.slurm.steps import NodeStep, Step
from hpcrl.runtime.coordinator.launcher import Handle, Launcher
from hpcrl.store.record import Record, State
from hpcrl.store.rundir import RunDir

_PLAN_SECONDS = 30.0  # after this, the watchdog tries again with a new coordinator
_BRIEF_SECONDS = 5.0


class SlurmLauncher(Launcher):
    """Implements `Launcher` for Slurm, with job steps, and with array tasks for elastic collectors."""

    def __init__(self, run: RunDir, job_id: str, array: CollectorArray | None, share: Share = WHOLE) -> None:
        self._run = run
        self._job_id = job_id
        self._array = array
        self._share = share
        self._steps = Children()
        self._node_steps: dict[str, NodeStep] = {}
        self._method = "auto"
        self._nodes: list[Node] = []
        identity = run.identity()
        self._launch, self._commands = identity.launch, RoleSteps(identity.id, identity.launch)
        self._has_unasked_gpus = False

    def plan(self, config: Config) -> Plan:
        self._method = config.cluster.mpi
        if not self._nodes:
            self._nodes = calls.until_answered(lambda: commands.allocation(self._job_id), _PLAN_SECONDS)
        if any(node.gpus for node in self._nodes):
            self._has_unasked_gpus = calls.until_answered(
                lambda: commands.has_unasked_gpus(self._job_id), _PLAN_SECONDS
            )
        plan = transform_in_slot(config, self._nodes, "slurm", self._share, elastic=self._array is not None)
        require_shareable(plan, self._share.parts)
        return plan

    def clear(self, earlier: Record) -> None:
        kill_leftovers(self._run, earlier)
        with contextlib.suppress(RunError):  # without their coordinator, they also end by themselves
            # This sends SIGKILL. With --signal=KILL, Slurm before 25.05.1 may drain a node if the step is
            # ending anyway: that request races with slurmstepd's own end, which then times out.
            commands.cancel(commands.steps_named(self._job_id, self._commands.prefix))

    def start(self, unit: Unit, generation: int, attempt: int) -> Handle:
        if self._array and unit.elastic:
            return self._array.want(unit.slots[0].index)
        if is_in_node_step(unit):
            return self._node_step(unit.hosts[0], generation).start(unit.name, attempt)
        method = mpi_method(self._method, self._python_in_step(unit.hosts[0])) if unit.slots[1:] else "none"
        prefix, environment = self._commands.of_unit(unit, method, self._job_environment(unit))
        self._steps.sweep()
        return self._steps.add(Step(self._run, unit, generation, attempt, prefix, environment))

    def _node_step(self, host: str, generation: int) -> NodeStep:
        """Returns the host's step, and starts one if it has none."""
        step = self._node_steps.get(host)
        if step is None or not step.takes_roles:
            prefix, environment = self._commands.of_node(host, os.environ)
            step = NodeStep(self._run, generation, host, prefix, THREAD_DEFAULTS | environment)
            self._node_steps[host] = step
        return step

    def _python_in_step(self, host: str) -> tuple[str, ...]:
        """Returns the command for a role's Python. With options for srun, that may be in a container."""
        if not self._launch.site.srun:
            return python_of(self._launch.site)
        srun, *options = self._commands.of_node(host, {})[0]
        return (
            srun,
            f"--jobid={os.environ.get('SLURM_JOB_ID', self._job_id)}",
            *options,
            *python_of(self._launch.site),
        )

    def _job_environment(self, unit: Unit) -> dict[str, str]:
        gpus = min((node.gpus for node in self._nodes if node.name in unit.hosts), default=0)
        return {
            **os.environ,
            **({"SLURM_GPUS_PER_NODE": str(gpus)} if gpus and self._has_unasked_gpus else {}),
        }

    def release(self, unit: Unit) -> None:
        if self._array and unit.elastic:
            self._array.release(unit.slots[0].index)

    def exclude(self, record: Record) -> bool:
        if not self._launch.outlives_job:
            return False
        try:
            job = scripts.first_job(Assignment.of(self._run, self._launch), self._launch, record.bad_nodes)
        except HpcrlError:  # the next fault tries again
            return False
        return any(node.name in str(job.directives.get("exclude")).split(",") for node in self._nodes)

    def take_incidents(self) -> list[str]:
        return self._array.take_incidents() if self._array else []

    def job_ids(self) -> list[str]:
        return [self._job_id, *(self._array.job_ids if self._array else [])]

    def is_ending(self) -> bool:
        return job_end.is_ending(self._job_id)

    def interruption(self, cause: signal.Signals | None) -> tuple[State, str]:
        """Returns "pending" unless the user interrupted the run. Its job then decides if it goes on."""
        state, reason = super().interruption(cause)
        return state if cause in (signal.SIGINT, signal.SIGHUP) else "pending", reason

    def close(self, *, run_goes_on: bool) -> None:
        node_steps = list(self._node_steps.values())
        for step in node_steps:
            step.leave()
        self._steps.close()
        for _ in Retry(0.01).attempts(_BRIEF_SECONDS):
            if all(step.poll() for step in node_steps):
                break
        reap(node_steps)
        if self._array:
            self._array.close(run_goes_on=run_goes_on)
