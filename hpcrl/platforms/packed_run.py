"""Holds the process that a shared job starts for each of its runs. It is that run's watchdog."""

import ctypes
import os
import signal
import sys
from pathlib import Path

from msgspec.structs import replace

from hpcrl.config import Config
from hpcrl.config.loading import on_one_rank
from hpcrl.core.errors import HpcrlError, Superseded
from hpcrl.core.processes import handling, log_to_output, this_process
from hpcrl.placement import Plan, transform
from hpcrl.platforms.child_process import kill_leftovers
from hpcrl.platforms.coordinator_watchdog import CoordinatorWatchdog
from hpcrl.platforms.local_launcher import LocalLauncher, this_machine
from hpcrl.platforms.slurm.collector_array import CollectorArray
from hpcrl.platforms.slurm.launcher import SlurmLauncher
from hpcrl.runtime.coordinator.launcher import Launcher
from hpcrl.runtime.coordinator.run_outcome import STOP_SIGNALS
from hpcrl.store.identity import Launch
from hpcrl.store.record import State
from hpcrl.store.rundir import RunDir

_PR_SET_PDEATHSIG = 1


class SharingLauncher(LocalLauncher):
    """Starts a run's roles as child processes, on the cores that the shared job has given this process."""

    def __init__(self, run: RunDir, launch: Launch, job_id: str) -> None:
        super().__init__(run, launch)
        assert launch.packing
        self._job_id, self._runs_at_once = job_id, launch.packing.runs_at_once

    def plan(self, config: Config) -> Plan:
        plan = super().plan(config)
        if self._job_id:
            plan = replace(plan, nodes=[replace(node, has_job_gpus=True) for node in plan.nodes])
        used = len({slot.gpu for slot in plan.roles} - {None}) * self._runs_at_once
        return replace(plan, gpu_share=min(1.0, plan.nodes[0].gpus / used)) if used else plan

    def job_ids(self) -> list[str]:
        return [self._job_id] if self._job_id else []

    def interruption(self, cause: signal.Signals | None) -> tuple[State, str]:
        """Leaves it to a scheduler's job whether the run goes on."""
        state, reason = super().interruption(cause)
        return "pending" if self._job_id else state, reason


class PackedRun(CoordinatorWatchdog):
    """The watchdog of one run in a shared job."""

    def _launcher(self) -> Launcher:
        launch = self._launch
        if launch.slurm and launch.packing and launch.packing.runs_at_once == 1:  # it has all the job's nodes
            return SlurmLauncher(
                self._run, self._job_id, CollectorArray(self._run) if launch.is_elastic else None
            )
        return SharingLauncher(self._run, launch, self._job_id)

    def train(self) -> None:
        if self._launch.serial:
            from hpcrl.roles.serial import run_serially

            owner = self._run.claim()
            owner.record.roles = [this_process("coordinator", "coordinator")]
            plan = transform(on_one_rank(self._run.config()), [this_machine()], "local")
            run_serially(owner, plan, lambda _: None, post_mortem=False)
            return
        with handling(self._signals.append, *STOP_SIGNALS):
            kill_leftovers(self._run, self._supervise().record)


def _main(path: str, job_id: str, cores: str) -> None:
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):  # the run saves and ends if the job's process dies
        prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if cores:
        os.sched_setaffinity(0, map(int, cores.split(",")))
    run = RunDir(Path(path))
    log_to_output(run.log("job"))
    try:
        PackedRun(run, job_id).train()
    except Superseded:  # by a command, such as `hpcrl stop`
        return
    except HpcrlError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _main(*sys.argv[1:])
