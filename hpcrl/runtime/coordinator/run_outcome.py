"""How a generation ends, and the recording of that in status.json."""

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

Observer = Callable[[Record], None]  # is shown the record at least once a second


class Outcome(NamedTuple):
    state: State
    reason: str
    bad_input: bool = False


def conclude(owner: Owner, work: Callable[[], Outcome]) -> None:
    """Does the work of a generation, and records how it ended, whatever happens."""
    with logging_to(owner.run.log("coordinator")):
        try:
            outcome = work()
        except Superseded:
            raise
        except Exception as error:
            outcome = Outcome("failed", explain(error), isinstance(error, InputError))
        log.info("The run is %s: %s", outcome.state, outcome.reason)
        owner.record.bad_input = outcome.bad_input
        owner.declare(outcome.state, outcome.reason)
