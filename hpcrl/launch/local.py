"""The launcher for one machine. It needs no services."""

import os
import shutil
import subprocess

from hpcrl.config import Config
from hpcrl.launch.base import Handle, Launcher
from hpcrl.launch.children import Child, kill_leftovers, reap
from hpcrl.launch.mpi import mpiexec
from hpcrl.placement import Node, Plan, Unit, transform
from hpcrl.processes import cpu_count, host_name, without_launcher_variables
from hpcrl.store.record import Record
from hpcrl.store.rundir import RunDir


def this_machine() -> Node:
    return Node(host_name(), cpu_count(), _gpu_count())


def _gpu_count() -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return sum(name.strip() not in ("", "-1", "NoDevFiles") for name in visible.split(","))
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())


class LocalLauncher(Launcher):
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._children: list[Child] = []

    def plan(self, config: Config) -> Plan:
        return transform(config, [this_machine()], "local")

    def clear(self, earlier: Record) -> None:
        kill_leftovers(earlier)

    def start(self, unit: Unit, epoch: int, attempt: int) -> Handle:
        prefix = mpiexec(len(unit.slots)) if len(unit.slots) > 1 else []
        child = Child(self._run, unit, epoch, attempt, prefix, without_launcher_variables(os.environ))
        self._children = [*(other for other in self._children if other.poll() is None), child]
        return child

    def close(self, *, run_goes_on: bool) -> None:
        reap(self._children)
