"""Keeps the live processes equal to the plan: starts units, and replaces those that die or hang."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hpcrl.comm.messages import Beat
from hpcrl.config.schema import CoordinatorConfig
from hpcrl.errors import RunError
from hpcrl.launch.base import Handle, Launcher
from hpcrl.placement import Plan, Unit
from hpcrl.processes import Clock, find, kill_tree
from hpcrl.store.logs import last_lines
from hpcrl.store.rundir import Owner

log = logging.getLogger(__name__)

_DYING_SECONDS = 30.0  # a unit that cannot be killed is fenced off, so its successor need not wait for ever


class Contact(NamedTuple):
    peer: bytes
    beat: Beat
    time: float


@dataclass
class Watch:
    """A unit, and its latest attempt."""

    unit: Unit
    attempt: int = 0
    handle: Handle | None = None
    since: float = 0.0  # when it was started or, if `dying`, killed
    dying: bool = False
    contacts: dict[str, Contact] = field(default_factory=dict)
    fruitless: int = 0  # attempts in a row that did none of their work
    fault: str = ""

    @property
    def is_live(self) -> bool:
        return self.handle is not None and not self.dying

    @property
    def addresses(self) -> list[str]:
        """Of all its processes, or none."""
        found = [contact and contact.beat.address for contact in map(self.contacts.get, self.names)]
        return [address for address in found if address] if all(found) else []

    @property
    def names(self) -> list[str]:
        return [slot.name for slot in self.unit.slots]


class Supervisor:
    def __init__(
        self, owner: Owner, launcher: Launcher, limits: CoordinatorConfig, dismiss: Callable[[bytes], None]
    ) -> None:
        self._owner = owner
        self._launcher = launcher
        self._limits = limits
        self._dismiss = dismiss
        self._clock = Clock()
        self.watches: dict[str, Watch] = {}
        self._by_role: dict[str, Watch] = {}
        self._wanted: set[str] = set()
        self.undisturbed = True  # no learner or collector has been replaced, added or removed

    def follow(self, plan: Plan) -> None:
        self.undisturbed = not self.watches
        self._wanted = {unit.name for unit in plan.units()}
        for unit in plan.units():
            watch = self.watches.setdefault(unit.name, Watch(unit))
            self._by_role |= dict.fromkeys(watch.names, watch)
        for name, watch in self.watches.items():
            if name not in self._wanted and watch.handle:
                self._kill(watch)
                self._launcher.release(watch.unit)

    def admit(self, peer: bytes, beat: Beat) -> Watch | None:
        """The sender's unit, unless it belongs to an attempt that is over."""
        watch = self._by_role.get(beat.process.name)
        if not watch or not watch.is_live:
            return None
        if (
            watch.unit.elastic and beat.attempt > watch.attempt
        ):  # the scheduler starts these, and numbers them
            self.undisturbed &= not watch.contacts
            watch.attempt = beat.attempt
        elif beat.attempt != watch.attempt or (watch.unit.elastic and not watch.contacts):
            return None
        watch.contacts[beat.process.name] = Contact(peer, beat, self._clock.now())
        if beat.fruitful:
            watch.fruitless = 0
        return watch

    def contacts(self) -> Iterator[Contact]:
        for watch in self.watches.values():
            yield from watch.contacts.values()

    def inspect(self) -> None:
        """Kills what has died in part, or hangs."""
        now = self._clock.now()
        for watch in self.watches.values():
            if not watch.handle:
                continue
            ending = watch.handle.poll()
            if watch.dying:
                if ending or now - watch.since > _DYING_SECONDS:
                    watch.handle, watch.dying = None, False
            elif ending:
                words = last_lines(self._owner.run.unit_log(watch.unit))
                self.condemn(
                    watch, f"{watch.unit.name} {ending}." + (f" Its log ends:\n{words}" if words else "")
                )
            elif hang := self._hang(watch, now):
                # Silence is also how a preempted collector looks, and that is no fault of the run's.
                self.condemn(watch, hang, counts=not watch.unit.elastic)

    def _hang(self, watch: Watch, now: float) -> str | None:
        hang, start = self._limits.hang_seconds, self._limits.start_seconds
        faults = []
        for name in watch.names:
            contact = watch.contacts.get(name)
            if contact is None or contact.beat.stuck_seconds is None:
                # Importing a large library can silence a process for long, so only the whole start is timed.
                began = (contact.time if contact else now) if watch.unit.elastic else watch.since
                if now - began > start:
                    faults.append(
                        (1, f"{name} did not start within {start:g} s (coordinator.start_seconds).")
                    )
            elif now - contact.time > hang:
                faults.append((0, f"{name} was silent for {hang:g} s (coordinator.hang_seconds)."))
            elif contact.beat.stuck_seconds > hang:
                where = f"Its stack is in {self._owner.run.log(name)}"
                faults.append((2, f"{name} was stuck for {hang:g} s (coordinator.hang_seconds). {where}."))
        return min(faults)[1] if faults else None  # a silent rank is why the others are stuck

    def condemn(self, watch: Watch, fault: str, *, counts: bool = True) -> None:
        log.warning(fault)
        watch.fault = fault
        watch.fruitless += counts and not any(contact.beat.fruitful for contact in watch.contacts.values())
        self.undisturbed &= watch.unit.kind == "evaluator"
        self._kill(watch)

    def _kill(self, watch: Watch) -> None:
        assert watch.handle
        for contact in watch.contacts.values():
            self._dismiss(contact.peer)
            if find(contact.beat.process):  # it may have lost the parent that the handle knows
                kill_tree(contact.beat.process.pid)
        watch.handle.kill()
        watch.contacts, watch.dying, watch.since = {}, True, self._clock.now()

    def vacancies(self) -> list[Watch]:
        """Units to start now. One that keeps failing waits longer each time."""
        now = self._clock.now()
        return [
            watch
            for name, watch in self.watches.items()
            if name in self._wanted and not watch.handle and now - watch.since >= min(watch.fruitless - 1, 5)
        ]

    def start(self, watch: Watch) -> None:
        unit, limit = watch.unit, self._limits.max_fruitless_starts
        if watch.fruitless >= limit and unit.kind != "learner":  # a group's count outlives the coordinator
            raise RunError(
                f"{watch.fault}\nThat was its start number {limit} in a row without doing any work."
            )
        watch.attempt += not unit.elastic
        if unit.kind != "collector":  # they write nothing
            self._owner.fence.delegate(f"{unit.name}.{watch.attempt}")
        log.info("Starting %s on %s.", unit.name, ", ".join(unit.hosts) or "whichever node comes free")
        watch.handle = self._launcher.start(unit, self._owner.epoch, watch.attempt)
        watch.since = self._clock.now()

    def handles(self) -> list[Handle]:
        """Of all that must be gone before the coordinator is."""
        return [watch.handle for watch in self.watches.values() if watch.handle and not watch.unit.elastic]
