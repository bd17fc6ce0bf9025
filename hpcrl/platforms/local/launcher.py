"""Holds the launcher for runs that have no scheduler."""

import os
from collections.abc import Sequence

from hpcrl.config import Config
from hpcrl.core.processes import cpu_count, host_name, without_launcher_variables
from hpcrl.placement import WHOLE, Node, Plan, Share, Unit, gpus_wanted, transform
from hpcrl.placement.sharing import transform_in_slot
from hpcrl.platforms.child_process import Child, Children, kill_leftovers
from hpcrl.platforms.mpi_library import mpiexec
from hpcrl.platforms.site_python import python_of
from hpcrl.platforms.visible_gpus import are_allocated, visible_gpus
from hpcrl.runtime.coordinator.launcher import Handle, Launcher
from hpcrl.store.identity import Launch
from hpcrl.store.record import Record
from hpcrl.store.rundir import RunDir


def this_machine() -> Node:
    return Node(host_name(), cpu_count(), len(visible_gpus()), are_allocated())


def plan_for_hosts(config: Config, hosts: Sequence[str]) -> Plan:
    """Returns a plan for the hosts. The first is this machine, and the others are assumed to be like it."""
    here = this_machine()
    gpus = max(here.gpus, gpus_wanted(config))
    return transform(config, [Node(name, here.cpus, gpus) for name in hosts], "hosts")


class LocalLauncher(Launcher):
    """Implements `Launcher` with child processes. The user starts the roles of any other hosts by hand."""

    def __init__(self, run: RunDir, launch: Launch, share: Share = WHOLE) -> None:
        self._run = run
        self._share = share
        self._hosts = launch.hosts
        self._python = python_of(launch.site)
        self._children = Children()

    def plan(self, config: Config) -> Plan:
        if self._hosts:
            return plan_for_hosts(config, self._hosts)
        return transform_in_slot(config, [this_machine()], "local", self._share)

    def clear(self, earlier: Record) -> None:
        kill_leftovers(self._run, earlier)

    def start(self, unit: Unit, generation: int, attempt: int) -> Handle:
        if self._hosts and unit.hosts != [self._hosts[0]]:
            return Handle(is_external=True)
        prefix = mpiexec(len(unit.slots), python=self._python) if len(unit.slots) > 1 else []
        self._children.sweep()
        environment = without_launcher_variables(os.environ)
        return self._children.add(Child(self._run, unit, generation, attempt, prefix, environment))

    def close(self, *, run_goes_on: bool) -> None:
        self._children.close()
