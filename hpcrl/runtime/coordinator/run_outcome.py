"""Defines the outcome of a generation, and records it in status.json."""

import logging
import signal
from collections.abc import Callable
from typing import NamedTuple

from hpcrl.core.errors import InputError, explain
from hpcrl.store.files import Superseded
from hpcrl.store.logs import logging_to
from hpcrl.store.record import Record, State
from hpcrl.store.rundir import Owner

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)

Observer = Callable[[Record], None]  # is called with the run's record at least once a second


class Outcome(NamedTuple):
    """The state in which a generation leaves the run, and why. `bad_input` marks an InputError."""

    state: State
    reason: str
    bad_input: bool = False


def run_and_record(owner: Owner, work: Callable[[], Outcome]) -> None:
    """Calls `work` and records its outcome. An exception is recorded as a failure.

    `Superseded` is raised on instead, because a later generation then owns the run directory.
    """
    with logging_to(owner.run.log("coordinator")):
        try:
            outcome = work()
        except Superseded:
            raise
        except Exception as error:
            outcome = Outcome("failed", explain(error), isinstance(error, InputError))
        log.info("The run is %s: %s", outcome.state, outcome.reason)
        owner.record.bad_input = outcome.bad_input
        owner.set_state(outcome.state, outcome.reason)
