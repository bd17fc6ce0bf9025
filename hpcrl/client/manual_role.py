"""This module holds `hpcrl role`, which starts one unit of a live run from a terminal."""

import os
import re
import signal
import subprocess
import sys
import time

from hpcrl.config.schema import MAX_COLLECTORS
from hpcrl.core.errors import InputError
from hpcrl.core.processes import handling, host_name, kill_marked, kill_tree, without_launcher_variables
from hpcrl.core.restarts import RestartPolicy
from hpcrl.placement import Plan, Unit
from hpcrl.platforms.child_process import MARK, THREAD_DEFAULTS, attempt_from_time, mark, role_command
from hpcrl.platforms.mpi_library import mpiexec
from hpcrl.platforms.run_status import read_status
from hpcrl.platforms.site_python import python_of
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import RunDir


def run_role(run: RunDir, name: str) -> int:
    """Runs the unit `name` in a child process, and returns the exit status for the command.

    If the run was started with --hosts, no scheduler restarts the unit, so this function does while the run
    is live.
    """
    launch, restarts = run.identity().launch, RestartPolicy(run.config().coordinator.max_fruitless_starts)
    if (status := read_status(run)).state != "running" or launch.serial:
        raise InputError(
            f"{run.path} is {'serial' if launch.serial else status.state}, so no role can join it."
        )
    while (record := run.record()).state in LIVE_STATES:
        start = run.start(record.generation)
        if start.plan.platform == "local" and start.coordinator.host != host_name():
            raise InputError(
                f"The run listens only on {start.coordinator.host} itself. Start it with --hosts."
            )
        unit, python = _unit(start.plan, name), python_of(launch.site)
        restarts.note_start()
        spread = unit.hosts if len(unit.hosts) > 1 and launch.hosts else []
        prefix = mpiexec(len(unit.slots), spread, python=python) if len(unit.slots) > 1 else []
        # In a terminal the role may wait at a breakpoint, which must not count as a hang.
        mode = "attended" if sys.stdin.isatty() and not launch.hosts else "by-hand"
        attempt = run, unit, record.generation, attempt_from_time()
        environment = {**THREAD_DEFAULTS, **without_launcher_variables(os.environ), MARK: mark(*attempt)}
        child = subprocess.Popen([*prefix, *role_command(*attempt, python), mode], env=environment)
        try:
            with handling(lambda _: signal.default_int_handler(0, None), signal.SIGTERM, signal.SIGHUP):
                failed = child.wait() != 0
        except KeyboardInterrupt:
            kill_tree(child.pid)
            return 0
        finally:
            kill_marked(MARK, environment[MARK].__eq__)
        restarts.note_exit(failed=failed)
        if not launch.hosts or restarts.is_exhausted:
            return int(failed)
        time.sleep(1.0)  # gives a coordinator that is ending time to record that
        if read_status(run).state not in LIVE_STATES or _has_left_the_plan(run, start.plan, unit):
            break
    return int(read_status(run).state == "failed")


def _has_left_the_plan(run: RunDir, plan: Plan, unit: Unit) -> bool:
    """Returns whether the unit is a planned collector that scaling down has since removed."""
    was_planned = any(slot.name == unit.name for slot in plan.roles)
    return unit.kind == "collector" and was_planned and unit.slots[0].index >= run.config().collectors


def _unit(plan: Plan, name: str) -> Unit:
    """Returns the unit that `name` stands for. A collector need not be in the plan."""
    if (match := re.fullmatch(r"collector-([0-9]{1,9})", name)) and int(match[1]) < MAX_COLLECTORS:
        return Unit.of_collector(int(match[1]))
    for unit in plan.units():
        if name in (unit.name, unit.kind, *(slot.name for slot in unit.slots)):  # ranks start only together
            return unit
    names = ", ".join(unit.name for unit in plan.units() if unit.kind != "collector")
    raise InputError(f"There is no role {name!r} to start. Choose {names}, or collector-N with any number.")
