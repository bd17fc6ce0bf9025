"""The coordinator: owns a run's life for one epoch. Samples and gradients never pass through it."""

import contextlib
import logging
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from hpcrl.comm.addresses import listening_host
from hpcrl.comm.messages import Beat, Evaluated, Failed, Orders, Stacks
from hpcrl.comm.sockets import MAX_CONTROL_BYTES, Keys, Server
from hpcrl.config import Config
from hpcrl.config.changes import differences
from hpcrl.config.loading import load
from hpcrl.errors import InputError, RunError, explain
from hpcrl.launch.base import Launcher
from hpcrl.placement import MAIN_GROUP
from hpcrl.processes import Clock, handling, this_process
from hpcrl.roles.journal import Journal
from hpcrl.roles.stacks import StackSurvey
from hpcrl.roles.supervisor import Supervisor, Watch
from hpcrl.store.files import Superseded
from hpcrl.store.logs import logging_to
from hpcrl.store.record import Record, State
from hpcrl.store.rundir import Owner, Start

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)
_TICK_SECONDS = 0.1
_RECORD_SECONDS = 2.0
_LEAVING_SECONDS = 2.0

Observer = Callable[[Record], None]  # is shown the record at least once a second


class Outcome(NamedTuple):
    state: State
    reason: str
    bad_input: bool = False


def conclude(owner: Owner, work: Callable[[], Outcome]) -> None:
    """Does the work of an epoch, and records how it ended, whatever happens."""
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


def coordinate(
    owner: Owner, launcher: Launcher, observer: Observer, signals: list[signal.Signals] | None = None
) -> None:
    """`signals` holds those that came before this call."""
    signals = [] if signals is None else signals

    def work() -> Outcome:
        outcome = None
        try:
            launcher.clear(owner.record)
            with contextlib.closing(Coordinator(owner, launcher, signals)) as coordinator:
                outcome = coordinator.run(observer)
            return outcome
        finally:
            superseded = owner.run.latest_epoch() != owner.epoch
            launcher.close(run_goes_on=superseded or (outcome is not None and outcome.state == "pending"))

    with handling(signals.append, *STOP_SIGNALS):
        conclude(owner, work)


class Coordinator:
    def __init__(self, owner: Owner, launcher: Launcher, signals: list[signal.Signals]) -> None:
        self._owner = owner
        self._launcher = launcher
        self._signals = signals
        self._config = config = owner.run.config()
        self._plan = launcher.plan(config)
        port = self._plan.slot("coordinator").port
        assert port is not None
        host = listening_host(self._plan, config.cluster.interface)
        self._server = Server(
            host, port, Keys.for_control(owner.run.secret(), owner.epoch), MAX_CONTROL_BYTES
        )
        self._process = this_process("coordinator", "coordinator", self._server.port)
        self._supervisor = Supervisor(owner, launcher, config.coordinator, self._dismiss, self._beginning)
        self._supervisor.follow(self._plan)
        self._journal = Journal(owner, config, MAIN_GROUP)
        self._learners = self._supervisor.watches[f"learners-{MAIN_GROUP}"]
        self._learners.fault = f"Last, the run was {owner.record.state}: {owner.record.reason}"
        self._clock = Clock()
        self._orders = Orders()
        self._stopping: Outcome | None = None
        self._failure: Outcome | None = None
        self._survey: StackSurvey | None = None
        self._surveys = 0
        self._fed = (-1, 0.0)  # the env steps, and since when they have stood there

    def run(self, observer: Observer) -> Outcome:
        owner = self._owner
        owner.save_plan(self._plan)
        start = Start(
            coordinator=self._process,
            address=self._server.address,
            config=self._config.model_dump(),
            plan=self._plan,
            cwd=owner.run.identity().launch.cwd,
            restarts=self._journal.record.restarts_once_resumed,
        )
        owner.announce(start)
        owner.record.state, owner.record.warnings = "running", []
        next_tick = next_record = 0.0
        while True:
            for peer, message in self._server.receive(_TICK_SECONDS):
                if isinstance(message, Beat):
                    self._hear(peer, message)
            self._update_orders()
            if (now := self._clock.now()) < next_tick:
                continue
            next_tick = now + _TICK_SECONDS / 2
            self._supervisor.inspect()
            if outcome := self._failure or self._outcome():
                return outcome
            self._fill_vacancies()
            if now >= next_record or self._journal.notable:
                next_record, self._journal.notable = now + _RECORD_SECONDS, False
                self._save_record()
                self._take_requests()
            if self._survey and (stacks := self._survey.result(now)):
                self._survey = None
                owner.save_stacks(stacks)
            observer(owner.record)

    def _hear(self, peer: bytes, beat: Beat) -> None:
        is_new = not self._supervisor.knows(beat.process.name)
        watch = self._supervisor.admit(peer, beat)
        if not watch:
            self._dismiss(peer)
            return
        self._journal.notable |= is_new
        for event in beat.events:
            if isinstance(event, Failed):
                self._failed(watch, beat.process.name, event)
                return
            if isinstance(event, Stacks) and self._survey:
                self._survey.answers[beat.process.name] = event.text
            elif not isinstance(event, Evaluated) or (event.attempt == self._learners.attempt):
                self._journal.hear(event)
        self._update_orders()
        self._server.send(peer, self._orders)

    def _failed(self, watch: Watch, name: str, event: Failed) -> None:
        record, budget = self._owner.record, self._config.env.error_budget
        text = f"{event.text}\n(in {name})"
        if watch.unit.kind != "learner" and not event.bad_input and record.errors_forgiven < budget:
            record.errors_forgiven += 1
            self._supervisor.condemn(
                watch, f"{text}\nForgiven: {record.errors_forgiven} of {budget}.", counts=False
            )
        else:
            self._failure = self._failure or Outcome("failed", text, event.bad_input)

    def _update_orders(self) -> None:
        orders = Orders(
            learners=self._learners.addresses if self._journal.training else [],
            attempt=self._learners.attempt,
            in_order=self._config.deterministic and self._supervisor.undisturbed,
            evaluated_steps=self._journal.evaluated_steps,
            surveys=self._surveys,
            stop=bool(self._stopping or self._journal.goal_met),
        )
        if orders != self._orders:
            self._orders = orders
            for contact in self._supervisor.contacts():
                self._server.send(contact.peer, orders)

    def _dismiss(self, peer: bytes) -> None:
        self._server.send(peer, Orders(dismissed=True))

    def _outcome(self) -> Outcome | None:
        journal, learners = self._journal, self._learners
        if self._signals and not self._stopping:
            self._begin_stopping(*self._launcher.interruption(self._signals[0]))
        if self._stopping and self._signals.count(signal.SIGINT) > 1:
            return Outcome(self._stopping.state, "interrupted twice, so without a last checkpoint")
        if (
            journal.finished
            and journal.finished.cause == "signal"
            and not self._stopping
            and learners.is_live
        ):
            if self._launcher.is_ending():
                self._begin_stopping(*self._launcher.interruption(None))
            else:
                self._supervisor.condemn(learners, "The learners were sent SIGTERM, and saved.", counts=False)
        at_rest = journal.finished or not (learners.is_live and journal.training)
        if journal.completion and at_rest:
            waits = journal.awaits_evaluation and learners.is_live and not self._stopping
            return None if waits else Outcome("completed", journal.completion)
        if self._stopping:
            return self._stopping if at_rest else None
        self._refuse_starvation()
        return None

    def _begin_stopping(self, state: State, reason: str) -> None:
        log.info("Saving and stopping: %s", reason)
        self._stopping, self._journal.notable = Outcome(state, reason), True

    def _refuse_starvation(self) -> None:
        steps, now = self._journal.record.progress.env_steps, self._clock.now()
        # Collectors with a queue of their own may take any time, and so may an evaluation that is awaited.
        excused = (
            bool(self._supervisor.awaited() or self._supervisor.hindered())
            or self._config.deterministic
            or not self._journal.training
        )
        waiting = self._journal.record.time_shares.get("waiting", 1.0) > 0.9
        if steps != self._fed[0] or excused or not waiting:
            self._fed = steps, now
        elif now - self._fed[1] > (limit := self._config.coordinator.start_seconds):
            raise RunError(
                f"The learners got no data for {limit:g} s (coordinator.start_seconds). If the env is that "
                f"slow, raise the limit. If collectors cannot reach {', '.join(self._learners.addresses)}, "
                "set cluster.interface or cluster.port_range."
            )

    def _fill_vacancies(self) -> None:
        for watch in [] if self._stopping else self._supervisor.vacancies():
            self._supervisor.start(watch)

    def _beginning(self, watch: Watch) -> None:
        if watch is self._learners:
            self._journal.starting(watch.fault, counts=not watch.unreachable)

    def _save_record(self) -> None:
        record = self._owner.record
        record.roles = [self._process, *(contact.beat.process for contact in self._supervisor.contacts())]
        record.job_ids = self._launcher.job_ids()
        record.reason = self._activity()
        self._owner.charge(*self._plan.holdings({role.name for role in record.roles}))
        self._owner.save_record()

    def _activity(self) -> str:
        if self._stopping:
            return f"saving: {self._stopping.reason}"
        if self._journal.awaits_evaluation:
            return "evaluating the last weights"
        if self._plan.platform == "hosts" and (absent := self._supervisor.awaited()):
            unit = absent[0].unit
            more = f", and {len(absent) - 1} more" if len(absent) > 1 else ""
            return (
                f"waiting for `hpcrl role {unit.name} RUN` on {', '.join(unit.hosts[:1]) or 'any host'}{more}"
            )
        if hindered := self._supervisor.hindered():
            return f"waiting for {hindered[0]}" + (f"; and {len(hindered) - 1} more" if hindered[1:] else "")
        if not (self._journal.training and self._learners.is_live):
            return "starting the learners"
        fed = any(role.kind == "collector" for role in self._owner.record.roles)
        return "" if fed else "waiting for collectors"

    def _take_requests(self) -> None:
        requests = self._owner.run.requests()
        if "stop" in requests and not (self._stopping and self._stopping.state == "stopped"):
            self._begin_stopping("stopped", "stopped by hpcrl stop")
        if "stacks" in requests:
            self._owner.drop_request("stacks")
            titles = {
                one.name: f"{one.name} on {one.host}, process {one.pid}" for one in self._owner.record.roles
            }
            self._survey, self._surveys = StackSurvey(titles, self._clock.now()), self._surveys + 1
        if "collectors" in requests and (count := self._owner.take_collectors_request()) is not None:
            try:
                self._scale(load(self._config.model_dump(), {"collector.count": count}))
            except InputError as error:
                log.warning("Not scaling: %s", error)

    def _scale(self, config: Config) -> None:
        if changes := differences(self._config, config):
            log.info("Scaling to %d collectors.", config.collector.count)
            self._plan, self._config = self._launcher.plan(config), config
            self._supervisor.follow(self._plan)
            self._owner.save_config(config, changes)
            self._owner.save_plan(self._plan)

    def close(self) -> None:
        """Leaves no role behind. Those that listen get a moment to go by themselves."""
        self._journal.close()
        self._owner.charge(*self._plan.holdings({role.name for role in self._owner.record.roles}))
        handles = self._supervisor.handles()
        for contact in self._supervisor.contacts():
            self._dismiss(contact.peer)
        deadline = time.monotonic() + _LEAVING_SECONDS
        while time.monotonic() < deadline and any(handle.poll() is None for handle in handles):
            for peer, _ in self._server.receive(0.02):
                self._dismiss(peer)
        for handle in handles:
            handle.kill()
        self._server.close()
