"""Defines the outcome of a generation, and records it in status.json."""

import contextlib
import logging
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from hpcrl.core.errors import HpcrlError, RunDirGone, Superseded, explain
from hpcrl.core.failures import Cause, cause_of, first_line
from hpcrl.runtime.coordinator.progress_log import note_incident
from hpcrl.store.logs import logging_to
from hpcrl.store.record import Record, State
from hpcrl.store.rundir import Owner, RunDir

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)

Observer = Callable[[Record], None]  # is called with the run's record at least once a second


class Outcome(NamedTuple):
    """The state in which a generation leaves the run, and why. `cause` is set if a fault has ended it."""

    state: State
    reason: str
    cause: Cause | None = None


def run_and_record(owner: Owner, work: Callable[[], Outcome], interrupted: State = "stopped") -> Outcome:
    """Calls `work`, and records and returns its outcome.

    An exception is a failure, except that a fault of the site leaves the run in the state `interrupted`.
    `Superseded` is raised on instead, because this generation can then no longer write.
    """
    owner.fence.be_patient()
    with logging_to(owner.run.log("coordinator")), _recording_a_move(owner):
        try:
            outcome = work()
        except Superseded:
            raise
        except Exception as error:
            outcome = Outcome("failed", explain(error), cause_of(error))
            if outcome.cause == "site":
                note_incident(owner.record, first_line(error))
                outcome = Outcome(interrupted, first_line(error), "site")
        log.info("The run is %s: %s", outcome.state, outcome.reason)
        owner.record.bad_input = outcome.cause == "input"
        owner.set_state(outcome.state, outcome.reason)
    return outcome


@contextlib.contextmanager
def _recording_a_move(owner: Owner) -> Iterator[None]:
    """Records the cause in the run directory's new place, if the block ends because it was moved."""
    descriptor = owner.fence.do(owner.run.path, lambda: os.open(owner.run.path, os.O_RDONLY))
    try:
        yield
    except RunDirGone:
        with contextlib.suppress(OSError, HpcrlError):  # it was deleted, or there is no /proc
            moved = Owner(RunDir(Path(f"/proc/self/fd/{descriptor}").resolve()), owner.generation)
            moved.set_state("stopped", f"the run directory was moved from {owner.run.path} while it was live")
        raise
    finally:
        os.close(descriptor)
