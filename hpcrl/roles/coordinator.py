"""The coordinator: owns a run's life for one epoch. Samples and gradients never pass through it."""

import contextlib
import logging
import signal
import time

from hpcrl.comm.addresses import listening_host
from hpcrl.comm.messages import Beat, Failed, Orders, PeriodEnded, Played, Stacks
from hpcrl.comm.sockets import MAX_CONTROL_BYTES, Keys, Server
from hpcrl.config import Config
from hpcrl.config.changes import differences
from hpcrl.config.loading import load
from hpcrl.errors import InputError, RunError
from hpcrl.launch.base import Launcher
from hpcrl.league.desk import Desk
from hpcrl.placement import MAIN_GROUP
from hpcrl.processes import Clock, handling, this_process
from hpcrl.roles.outcome import STOP_SIGNALS, Observer, Outcome, conclude
from hpcrl.roles.squad import Squad
from hpcrl.roles.stacks import StackSurvey
from hpcrl.roles.supervisor import Supervisor, Watch
from hpcrl.store.code import using_frozen
from hpcrl.store.record import State
from hpcrl.store.rundir import Owner, Start

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_RECORD_SECONDS = 2.0
_LEAVING_SECONDS = 2.0


def coordinate(
    owner: Owner, launcher: Launcher, observer: Observer, signals: list[signal.Signals] | None = None
) -> None:
    """`signals` holds those that came before this call."""
    signals = [] if signals is None else signals

    def work() -> Outcome:
        outcome = None
        try:
            launcher.clear(owner.record)
            # A league's matchmaker may be the user's own.
            with (
                using_frozen(owner.run.code),
                contextlib.closing(Coordinator(owner, launcher, signals)) as coordinator,
            ):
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
        self._desk = Desk(config, owner.run.league, owner.fence) if config.league else None
        port = self._plan.slot("coordinator").port
        assert port is not None
        host = listening_host(self._plan, config.cluster.interface)
        self._server = Server(
            host, port, Keys.for_control(owner.run.secret(), owner.epoch), MAX_CONTROL_BYTES
        )
        self._process = this_process("coordinator", "coordinator", self._server.port)
        self._supervisor = Supervisor(owner, launcher, config.coordinator, self._dismiss, self._beginning)
        self._supervisor.follow(self._plan)
        owner.record.keep_groups(config.groups)
        self._squads = {group: Squad(owner, config, group, self._supervisor) for group in config.groups}
        self._notable = False  # something has happened that `status` should show at once
        self._clock = Clock()
        self._stopping: Outcome | None = None
        self._failure: Outcome | None = None
        self._survey: StackSurvey | None = None
        self._surveys = 0

    def run(self, observer: Observer) -> Outcome:
        owner = self._owner
        owner.save_plan(self._plan)
        start = Start(
            coordinator=self._process,
            address=self._server.address,
            config=self._config.model_dump(),
            plan=self._plan,
            cwd=owner.run.identity().launch.cwd,
            restarts=owner.record.main.restarts_once_resumed,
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
            news = [squad.journal.take_news() for squad in self._squads.values()]
            if now >= next_record or self._notable or any(news):
                next_record, self._notable = now + _RECORD_SECONDS, False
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
        self._notable |= is_new
        squad = self._squads[watch.unit.group]
        for event in beat.events:
            if isinstance(event, Failed):
                self._failed(watch, beat.process.name, event)
                return
            if isinstance(event, Stacks) and self._survey:
                self._survey.answers[beat.process.name] = event.text
            elif isinstance(event, Played | PeriodEnded) and self._desk:
                self._desk.hear(event, squad.group)
            else:
                squad.hear(event)
                if self._desk and squad.journal.completion:
                    self._desk.retire(squad.group)
        self._update_orders()
        self._server.send(peer, squad.orders_for(watch.unit.kind))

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

    @property
    def _goal_met(self) -> str | None:
        return self._squads[MAIN_GROUP].journal.goal_met or (self._desk.goal_met if self._desk else None)

    def _update_orders(self) -> None:
        desk = self._desk
        lineups = desk.lineups(self._clock.now()) if desk else {}
        for group, squad in self._squads.items():
            period = desk.league.periods.get(group) if desk else None
            common = Orders(
                in_order=self._config.deterministic and self._supervisor.undisturbed,
                surveys=self._surveys,
                period=period,
                lineup=lineups.get(group),
                duels=desk.duels if desk else [],
                stop=bool(self._stopping or self._goal_met),
            )
            squad.update(common, self._server.send)
            squad.journal.record.player = period.player if period else squad.journal.record.player

    def _dismiss(self, peer: bytes) -> None:
        self._server.send(peer, Orders(dismissed=True))

    def _outcome(self) -> Outcome | None:
        squads, main = self._squads.values(), self._squads[MAIN_GROUP]
        if self._signals and not self._stopping:
            self._begin_stopping(*self._launcher.interruption(self._signals[0]))
        if self._stopping and self._signals.count(signal.SIGINT) > 1:
            return Outcome(self._stopping.state, "interrupted twice, so without a last checkpoint")
        for squad in squads:
            finished = squad.journal.finished
            if finished and finished.cause == "signal" and not self._stopping and squad.learners.is_live:
                if self._launcher.is_ending():
                    self._begin_stopping(*self._launcher.interruption(None))
                else:
                    self._supervisor.condemn(
                        squad.learners, "The learners were sent SIGTERM, and saved.", counts=False
                    )
        at_rest = all(squad.is_at_rest for squad in squads)
        spent = main.journal.completion if all(squad.journal.completion for squad in squads) else None
        if (completion := self._goal_met or spent) and at_rest:
            waits = main.journal.awaits_evaluation and main.learners.is_live and not self._stopping
            return None if waits else Outcome("completed", completion)
        if self._stopping:
            return self._stopping if at_rest else None
        # Collectors with a queue of their own may take any time, and so may an evaluation that is awaited.
        excused = (
            bool(self._supervisor.awaited() or self._supervisor.hindered()) or self._config.deterministic
        )
        for squad in squads:
            is_between_periods = self._desk is not None and squad.group not in self._desk.league.periods
            squad.refuse_starvation(self._clock.now(), excused=excused or is_between_periods)
        return None

    def _begin_stopping(self, state: State, reason: str) -> None:
        log.info("Saving and stopping: %s", reason)
        self._stopping, self._notable = Outcome(state, reason), True

    def _fill_vacancies(self) -> None:
        for watch in [] if self._stopping else self._supervisor.vacancies():
            self._supervisor.start(watch)

    def _beginning(self, watch: Watch) -> None:
        if watch.unit.kind == "learner":
            is_idle = self._desk is not None and watch.unit.group not in self._desk.league.periods
            self._squads[watch.unit.group].journal.starting(
                watch.fault, counts=not (watch.unreachable or is_idle)
            )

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
        if self._squads[MAIN_GROUP].journal.awaits_evaluation:
            return "evaluating the last weights"
        if self._plan.platform == "hosts" and (absent := self._supervisor.awaited()):
            unit = absent[0].unit
            more = f", and {len(absent) - 1} more" if len(absent) > 1 else ""
            return (
                f"waiting for `hpcrl role {unit.name} RUN` on {', '.join(unit.hosts[:1]) or 'any host'}{more}"
            )
        if hindered := self._supervisor.hindered():
            return f"waiting for {hindered[0]}" + (f"; and {len(hindered) - 1} more" if hindered[1:] else "")
        if not all(squad.is_training for squad in self._squads.values()):
            return "starting the learners"
        if self._desk and self._desk.duels:
            return "settling the payoffs of a new snapshot"
        fed = any(role.kind == "collector" for role in self._owner.record.roles)
        return "" if fed or not self._config.collectors else "waiting for collectors"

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
        for squad in self._squads.values():
            squad.journal.close()
        if self._desk:
            with contextlib.suppress(RunError):  # the outcome says what is wrong
                self._desk.save()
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
