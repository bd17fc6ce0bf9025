"""The batch process of one elastic collector. It follows the run from epoch to epoch, and ends with it."""

import logging
import os
import random
import signal
import sys
import time
from pathlib import Path

from hpcrl.launch.children import Child, CrashLoop, reap, self_numbered
from hpcrl.launch.slurm import commands, script
from hpcrl.launch.status import read_status
from hpcrl.placement import Unit
from hpcrl.processes import handling, log_to_output, without_launcher_variables
from hpcrl.store.record import LIVE_STATES
from hpcrl.store.rundir import RunDir

log = logging.getLogger("hpcrl.element")


def follow(run: RunDir, index: int) -> int:
    unit, name, config = Unit.of_collector(index), script.array_name(run), run.config()
    signals: list[signal.Signals] = []
    loop, next_query = CrashLoop(config.coordinator.max_fruitless_starts), 0.0
    with handling(signals.append, signal.SIGTERM, signal.SIGUSR1):
        while signal.SIGTERM not in signals and run.exists():
            record = run.record()
            if record.state not in LIVE_STATES or time.monotonic() >= next_query:
                # All elements together ask Slurm about once in three seconds.
                next_query = time.monotonic() + random.uniform(1.5, 4.5) * min(config.collectors, 40)
                if (status := read_status(run)).state not in LIVE_STATES:
                    log.info("The run is %s, so the array is cancelled.", status.state)
                    break
                is_running, seen = status.state == "running", record.heartbeat
            if record.state != "running" or not (is_running or record.heartbeat != seen):
                time.sleep(0.5)
                continue
            signals[:] = [one for one in signals if one != signal.SIGUSR1]
            is_running, seen = False, record.heartbeat
            loop.starting()
            child = Child(
                run, unit, record.epoch, self_numbered(), [], without_launcher_variables(os.environ)
            )
            while child.poll() is None and not signals and run.latest_epoch() == record.epoch:
                time.sleep(1.0)
            crashed = child.process.returncode not in (None, 0) and run.latest_epoch() == record.epoch
            log.info("%s %s.", unit.name, child.poll() or "is being ended")
            reap([child])
            if loop.is_hopeless(failed=crashed):
                return 1
    if signal.SIGTERM not in signals:
        commands.cancel_named(name)
    return 0


if __name__ == "__main__":
    log_to_output(None)
    sys.exit(follow(RunDir(Path(sys.argv[1])), int(os.environ["SLURM_ARRAY_TASK_ID"])))
