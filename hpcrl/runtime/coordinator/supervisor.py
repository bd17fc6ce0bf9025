"""Holds the supervisor, which keeps the live processes in line with the plan."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from hpcrl.comm.messages import Ack, Event, Heartbeat, Orders
from hpcrl.comm.transport import ServerTransport
from hpcrl.config.schema import CoordinatorConfig
from hpcrl.core.clock import Clock
from hpcrl.core.errors import RunError
from hpcrl.core.failures import gpu_fault
from hpcrl.core.processes import find, kill_tree
from hpcrl.core.restarts import MAX_PAUSE, RestartPolicy
from hpcrl.placement import Plan, Unit
from hpcrl.runtime.coordinator.launcher import Handle, Launcher
from hpcrl.runtime.coordinator.progress_log import note_incident
from hpcrl.store.logs import last_lines
from hpcrl.store.rundir import Owner

log = logging.getLogger(__name__)

_DYING_SECONDS = 30.0  # how long to wait for a killed unit; fencing makes a survivor harmless


class Contact(NamedTuple):
    """The latest heartbeat of one process, with its sender and its time of arrival."""

    peer: bytes
    heartbeat: Heartbeat
    time: float
    events: int  # how many of its events have been handled
    is_first: bool


@dataclass
class UnitState:
    """A unit and the state of its latest attempt."""

    unit: Unit
    restarts: RestartPolicy
    attempt: int = 0
    handle: Handle | None = None
    since: float = 0.0  # when it was started or, if `dying`, killed
    dying: bool = False
    contacts: dict[str, Contact] = field(default_factory=dict)  # by role
    fault: str = ""  # why the unit was last replaced
    heard_at: float = float("-inf")  # when any of its attempts last sent a heartbeat
    unreachable: bool = False  # it was heard from recently, but its last attempt sent no heartbeat
    awaits_site: bool = False  # it has not been heard from since the scheduler failed to start it

    @property
    def is_live(self) -> bool:
        return self.handle is not None and not self.dying

    @property
    def is_external(self) -> bool:
        return self.is_live and self.handle is not None and self.handle.is_external

    @property
    def is_absent(self) -> bool:
        """Returns whether the unit is started externally and has not yet sent a heartbeat."""
        return self.is_external and not self.contacts

    @property
    def pending_reason(self) -> str | None:
        """Returns why the platform has not started the unit yet, if it has not."""
        if self.awaits_site:
            return "the scheduler does not answer"
        return self.handle.pending_reason if self.handle and not self.dying and not self.contacts else None

    @property
    def addresses(self) -> list[str]:
        """Returns the addresses of all the unit's processes, or an empty list while any is unknown."""
        found = [self.contacts.get(slot.name) for slot in self.unit.slots]
        known = [one.heartbeat.address for one in found if one and one.heartbeat.address]
        return known if len(known) == len(found) else []


class Supervisor:
    """The part of the coordinator that starts the planned units, and replaces those that die or hang."""

    def __init__(
        self,
        owner: Owner,
        limits: CoordinatorConfig,
        launcher: Launcher,
        transport: ServerTransport,
        clock: Clock,
        on_attempt: Callable[[UnitState], None],
    ) -> None:
        """`on_attempt` is called whenever a new attempt of a unit begins."""
        self.must_move = False  # the run needs a new job, to get away from a bad node
        self._owner, self._limits, self._on_attempt = owner, limits, on_attempt
        self._launcher, self._transport, self._clock = launcher, transport, clock
        self.units: dict[str, UnitState] = {}
        self.by_role: dict[str, UnitState] = {}
        self._wanted: set[str] = set()

    def set_plan(self, plan: Plan) -> None:
        """Adopts a new plan, and kills the units that are not in it."""
        # `undisturbed` holds until the plan changes or a unit other than the evaluator is replaced.
        self.undisturbed, self._plan = not self.units, plan
        earlier, self._wanted = self._wanted, {self._track(unit).unit.name for unit in plan.units()}
        for state in [self.units[name] for name in earlier - self._wanted if self.units[name].handle]:
            self._kill(state)
            self._launcher.release(state.unit)

    def _track(self, unit: Unit) -> UnitState:
        state = self.units.setdefault(
            unit.name, UnitState(unit, RestartPolicy(self._limits.max_fruitless_starts))
        )
        state.unit = unit  # a collector that joined by hand may now have a place in the plan
        self.by_role |= {slot.name: state for slot in unit.slots}
        return state

    def admit(self, peer: bytes, heartbeat: Heartbeat) -> list[Event] | None:
        """Records a heartbeat, acknowledges its events and returns those that are new.

        A sender that is not part of its unit's current attempt is dismissed, and None is returned.
        """
        name, state = heartbeat.process.name, self.by_role.get(heartbeat.process.name)
        if not state and heartbeat.by_hand and heartbeat.process.kind == "collector":
            state = self._track(self._plan.unit(name))
        if state and heartbeat.attempt > state.attempt and (heartbeat.by_hand or state.is_external):
            self._adopt(state, heartbeat)
        elif not (state and state.is_live and heartbeat.attempt == state.attempt) or state.is_absent:
            self.dismiss(peer)
            return None
        state.awaits_site = False
        handled = state.contacts[name].events if name in state.contacts else 0
        events, state.heard_at = heartbeat.events[handled - heartbeat.first_event :], self._clock()
        state.contacts[name] = Contact(
            peer, heartbeat, state.heard_at, handled + len(events), name not in state.contacts
        )
        if heartbeat.events:
            self._transport.send(peer, Ack(handled + len(events)))
        if heartbeat.made_progress:
            state.restarts.note_progress()
        return events

    def dismiss(self, peer: bytes) -> None:
        self._transport.send(peer, Orders(dismissed=True))

    def _adopt(self, state: UnitState, heartbeat: Heartbeat) -> None:
        """Makes an externally started attempt the unit's current one."""
        log.info("%s joins from %s.", state.unit.name, heartbeat.process.host)
        self.undisturbed &= state.is_absent
        if not state.is_external:
            self._kill(state)
            state.handle, state.dying = Handle(is_external=True), False
        state.contacts, state.since = {}, self._clock()
        self._delegate(state.unit, heartbeat.attempt)
        self._begin(state, heartbeat.attempt)

    def _begin(self, state: UnitState, attempt: int) -> None:
        state.attempt = attempt
        self._on_attempt(state)

    def _delegate(self, unit: Unit, attempt: int) -> None:
        if unit.kind != "collector":  # which writes nothing
            self._owner.fence.delegate(f"{unit.name}.{attempt}")

    def contacts(self) -> list[Contact]:
        return [contact for state in self.units.values() for contact in state.contacts.values()]

    def check(self) -> None:
        """Kills each unit that has lost a process or hangs, so that `start_missing` starts it again."""
        now = self._clock()
        for state in self.units.values():
            if not state.handle:
                continue
            ending = state.handle.poll()
            if state.dying:
                if ending or now - state.since > _DYING_SECONDS:
                    state.handle, state.dying = None, False
            elif ending:
                self._on_exit(state, ending, state.handle.is_site_fault)
            elif state.handle.pending_reason:
                state.since = now
            elif hang := self._hang(state, now):
                # Silence is also how a preempted collector looks, and that is no fault of the run's.
                self.replace(state, hang, forgive=state.is_external and state.unit.kind != "learner")

    def _on_exit(self, state: UnitState, ending: str, is_site_fault: bool) -> None:
        for name in state.contacts:  # NCCL's watchdog aborts a rank, which then raises no exception
            this_attempt = last_lines(self._owner.run.log(name), 60).rpartition(f"{name} starts: ")[2]
            if fault := gpu_fault(this_attempt):
                self.on_gpu_fault(state, name, fault)
                return
        words = last_lines(self._owner.run.unit_log(state.unit))
        fault = f"{state.unit.name} {ending}." + (words and f" Its log ends:\n{words}")
        self.replace(state, fault, forgive=is_site_fault)
        state.awaits_site = is_site_fault

    def on_gpu_fault(self, state: UnitState, name: str, text: str) -> None:
        """Replaces the unit of the role `name`, and counts the fault against that role's node."""
        record, node = self._owner.record, self._launcher.node_of(state.contacts[name].heartbeat.process.host)
        record.gpu_faults[node] = record.gpu_faults.get(node, 0) + 1
        self.replace(state, f"{name} had a GPU fault on {node}: {text}")
        if node in record.bad_nodes:
            self.must_move |= self._launcher.exclude(record)

    def _hang(self, state: UnitState, now: float) -> str | None:
        """Returns a message that says how the unit hangs, or None if it does not."""
        hang, start = self._limits.hang_seconds, self._limits.start_seconds
        faults = []
        for name in [slot.name for slot in state.unit.slots]:
            contact = state.contacts.get(name)
            if contact is None or contact.heartbeat.stuck_seconds is None:
                # Importing a large library can silence a process for long, so only the whole start is timed.
                if now - state.since > start and not state.is_absent:
                    faults.append(
                        (1, f"{name} did not start within {start:g} s (coordinator.start_seconds).")
                    )
            elif now - contact.time > hang:
                faults.append((0, f"{name} was silent for {hang:g} s (coordinator.hang_seconds)."))
            elif contact.heartbeat.stuck_seconds > hang:
                where = f"Its stack is in {self._owner.run.log(name)}"
                faults.append((2, f"{name} was stuck for {hang:g} s (coordinator.hang_seconds). {where}."))
        # A silent rank is why the others are stuck. While any rank works, the stuck ones only wait for it.
        is_fault = faults and (min(faults)[0] < 2 or len(faults) == len(state.unit.slots))
        return min(faults)[1] if is_fault else None

    def replace(self, state: UnitState, fault: str, *, forgive: bool = False) -> None:
        """Kills the unit so that `start_missing` starts it again.

        With `forgive`, the failed start does not count towards coordinator.max_fruitless_starts.
        """
        note_incident(self._owner.record, fault)
        state.fault = fault
        # Slurm takes minutes to declare a node dead and requeue the job. Until then each start there fails.
        state.unreachable = not state.contacts and self._clock() - state.heard_at < self._limits.start_seconds
        if forgive or state.unreachable:
            state.restarts.forgive()
        self.undisturbed &= state.unit.kind == "evaluator"
        self._kill(state)

    def _kill(self, state: UnitState) -> None:
        for contact in state.contacts.values():
            self.dismiss(contact.peer)
            if find(contact.heartbeat.process):  # it may have lost the parent that the handle knows
                kill_tree(contact.heartbeat.process.pid)
        if state.handle:
            state.handle.kill()
        state.contacts, state.dying, state.since = {}, True, self._clock()

    def start_missing(self) -> None:
        """Starts each planned unit that is not running, after its pause. Raises RunError on a crash loop."""
        for name, state in self.units.items():
            pause = MAX_PAUSE if state.unreachable or state.awaits_site else state.restarts.pause
            if state.handle or name not in self._wanted or self._clock() - state.since < pause:
                continue
            if state.restarts.is_exhausted:
                work = "reaching a new checkpoint" if state.unit.kind == "learner" else "doing any work"
                raise RunError(
                    f"{state.fault}\n{name} started {state.restarts.limit} times without {work} "
                    "(coordinator.max_fruitless_starts)."
                )
            self._delegate(state.unit, state.attempt + 1)
            state.handle = self._launcher.start(state.unit, self._owner.generation, state.attempt + 1)
            log.info("Starting %s on %s.", name, ", ".join(state.unit.hosts) or "whichever node comes free")
            state.restarts.note_start()
            state.since = self._clock()
            if not state.is_external:
                self._begin(state, state.attempt + 1)

    def pending(self) -> list[str]:
        """Returns a line for each unit that the platform has not started yet, with the reason."""
        return [
            f"{name}: {state.pending_reason}"
            for name, state in self.units.items()
            if state.pending_reason and name in self._wanted
        ]
