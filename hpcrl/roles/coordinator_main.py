"""Builds a run's coordinator, and runs it over sockets until the run ends or is interrupted."""

import contextlib
import signal

from hpcrl.callbacks.controller import CallbackController
from hpcrl.comm.addresses import listening_host
from hpcrl.comm.sockets import MAX_CONTROL_BYTES, Keys, Server
from hpcrl.config import Config
from hpcrl.core.clock import AwakeClock
from hpcrl.core.failures import cause_of
from hpcrl.core.processes import handling
from hpcrl.league.controller import LeagueController
from hpcrl.runtime.coordinator.controller import Controller, ReturnGoal
from hpcrl.runtime.coordinator.coordinator import Coordinator
from hpcrl.runtime.coordinator.launcher import Launcher
from hpcrl.runtime.coordinator.run_outcome import STOP_SIGNALS, Observer, Outcome, run_and_record
from hpcrl.search.controller import TrialController
from hpcrl.store.code import using_frozen
from hpcrl.store.rundir import Owner

_WAIT_SECONDS = 0.1


def make_controllers(config: Config, owner: Owner | None = None) -> list[Controller]:
    """Returns the run's controllers. Without an owner, as in a check, they read and write no files."""
    return [
        ReturnGoal(config.stop.eval_return),
        *([LeagueController(config, owner)] if config.league else []),
        *([CallbackController(config, owner)] if config.callbacks else []),
        *([TrialController(config, owner)] if config.is_trial else []),  # last, to score what callbacks log
    ]


def coordinate(
    owner: Owner, launcher: Launcher, observer: Observer, signals: list[signal.Signals]
) -> Outcome:
    """Runs the coordinator for one generation, and records and returns the outcome.

    `signals` holds the stop signals that arrived before this call. Later ones are appended to it.
    """

    def work() -> Outcome:
        goes_on = False
        try:
            launcher.clear(owner.record)
            config, keys = owner.run.config(), Keys.for_control(owner.run.secret(), owner.generation)
            plan = launcher.plan(config)
            host = listening_host(plan, config.cluster.interface)
            port = plan.slot("coordinator").port or "auto"
            # A controller may run the user's own code, such as a league's matchmaker.
            with (
                using_frozen(owner.run.code),
                contextlib.closing(Server(host, port, keys, MAX_CONTROL_BYTES)) as server,
            ):
                controllers = make_controllers(config, owner)
                coordinator = Coordinator(owner, config, launcher, server, AwakeClock(), controllers, signals)
                with contextlib.closing(coordinator):
                    while not (outcome := coordinator.step(_WAIT_SECONDS)):
                        observer(owner.record)
            goes_on = outcome.state == "pending"
            return outcome
        except Exception as error:
            is_taken_over = owner.fence.is_revoked and owner.run.latest_generation() > owner.generation
            goes_on = is_taken_over or cause_of(error) == "site"
            raise
        finally:
            launcher.close(run_goes_on=goes_on)

    with handling(signals.append, *STOP_SIGNALS):
        return run_and_record(owner, work, launcher.interruption(None)[0])
