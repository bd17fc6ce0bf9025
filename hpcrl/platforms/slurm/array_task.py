"""Holds the batch process of one elastic collector, which is one task of a Slurm job array."""

import logging
import os
import random
import signal
import sys
import time
from pathlib import Path

from hpcrl.core.processes import handling, log_to_output, without_launcher_variables
from hpcrl.core.restarts import RestartPolicy
from hpcrl.placement import Unit
from hpcrl.platforms.child_process import Child, Children, attempt_from_time
from hpcrl.platforms.run_status import read_status
from hpcrl.platforms.site_python import python_of
from hpcrl.platforms.slurm import commands, job_builders
from hpcrl.platforms.slurm.step_command import site_options, step_command, without_placing
from hpcrl.platforms.slurm.steps import Step
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import RunDir

log = logging.getLogger("hpcrl.array_task")


def _start(run: RunDir, unit: Unit, generation: int) -> Child:
    """Starts the collector, in a step of its own if the profile adds options to steps."""
    launch = run.identity().launch
    options = without_placing(site_options(launch.site, launch.slurm))
    if not any(options.values()):
        return Child(run, unit, generation, attempt_from_time(), [], without_launcher_variables(os.environ))
    hosts, python = [os.environ["SLURMD_NODENAME"]], python_of(launch.site)
    command = step_command(unit.name, hosts, 1, "none", python, os.environ, gpus=True, options=options)
    return Step(run, unit, generation, attempt_from_time(), *command)


def follow(run: RunDir, index: int) -> int:
    """Runs collector `index` under each coordinator in turn until the run ends. Returns the exit status."""
    unit, name, config = Unit.of_collector(index), job_builders.array_name(run), run.config()
    signals: list[signal.Signals] = []
    restarts, next_query = RestartPolicy(config.coordinator.max_fruitless_starts), 0.0
    children, pause = Children(), max(0.5, config.collectors / 200)  # status.json grows with the roles
    with handling(signals.append, signal.SIGTERM, signal.SIGUSR1):
        while signal.SIGTERM not in signals and run.exists():
            record = run.record()
            if record.state not in LIVE_STATES or time.monotonic() >= next_query:
                # Each task asks less often in a larger array: up to 40 tasks together ask once in 3 s.
                next_query = time.monotonic() + random.uniform(1.5, 4.5) * min(config.collectors, 40)
                if (status := read_status(run)).state not in LIVE_STATES:
                    log.info("The run is %s, so the array is cancelled.", status.state)
                    break
                is_running, seen = status.state == "running", record.heartbeat
            if record.state != "running" or not (is_running or record.heartbeat != seen):
                time.sleep(pause)
                continue
            signals[:] = [one for one in signals if one != signal.SIGUSR1]
            is_running, seen = False, record.heartbeat
            restarts.note_start()
            fence, child = run.fence(record.generation), children.add(_start(run, unit, record.generation))
            while child.poll() is None and not signals and not fence.is_revoked:
                time.sleep(1.0)
            crashed = child.process.returncode not in (None, 0) and not fence.is_revoked
            log.info("%s %s.", unit.name, child.poll() or "is being ended")
            children.close()
            restarts.note_exit(failed=crashed)
            if restarts.is_exhausted:
                return 1
    if signal.SIGTERM not in signals:
        commands.cancel_named(name)
    return 0


if __name__ == "__main__":
    log_to_output(None)
    sys.exit(follow(RunDir(Path(sys.argv[1])), int(os.environ["SLURM_ARRAY_TASK_ID"])))
