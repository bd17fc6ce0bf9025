"""The process that a watchdog starts: it coordinates one generation of a run, or trains a serial run."""

import contextlib
import os
import pkgutil
import signal
import sys
from pathlib import Path

import msgspec

from hpcrl.config.loading import on_one_rank
from hpcrl.core.errors import HpcrlError, Superseded
from hpcrl.core.processes import handling, log_to_output
from hpcrl.platforms.job.watchdog import SITE_FAULT, Briefing
from hpcrl.roles.binding import bind
from hpcrl.roles.coordinator_main import coordinate
from hpcrl.runtime.coordinator.run_outcome import STOP_SIGNALS
from hpcrl.store.record import Record
from hpcrl.store.rundir import Owner, RunDir


def _serve(run: RunDir, briefing: Briefing, signals: list[signal.Signals]) -> int:
    """Returns the exit status."""

    def tick(_: Record) -> None:
        try:
            with contextlib.suppress(BlockingIOError):  # the job's process is paused
                os.write(briefing.ticks, b".")
        except BrokenPipeError:  # it has died, so the run saves and ends
            if not signals:
                signals.append(signal.SIGTERM)

    owner = run.patiently(lambda: Owner(run, briefing.generation))
    if briefing.job_id:
        owner.record.job_ids, owner.record.command = [briefing.job_id], None
    allocation = pkgutil.resolve_name(briefing.allocation)
    launcher = run.patiently(lambda: allocation.launcher(run, briefing.job_id, briefing.share))
    if not run.patiently(run.identity).launch.serial:
        return SITE_FAULT if coordinate(owner, launcher, tick, signals).cause == "site" else 0
    plan = launcher.plan(on_one_rank(run.config()))
    bind(plan, plan.slot("coordinator"))  # before torch starts any thread
    from hpcrl.roles.serial import run_serially

    run_serially(owner, plan, tick, signals, post_mortem=False)
    return 0


def _main(path: str, briefing_text: str) -> int:
    run, briefing = RunDir(Path(path)), msgspec.json.decode(briefing_text, type=Briefing)
    os.set_inheritable(briefing.ticks, False)
    signals: list[signal.Signals] = []
    with handling(signals.append, *STOP_SIGNALS):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # see `Watchdog._start`
        try:
            if not briefing.has_terminal:
                run.patiently(lambda: log_to_output(run.log("job")))
            status = _serve(run, briefing, signals)
        except Superseded:  # the watchdog finds that out from its own fence
            status = 1
        except HpcrlError as error:
            print(error, file=sys.stderr)
            status = 1
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # a late one must not look like a crash
    return status


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
