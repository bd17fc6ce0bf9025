"""Keeps the live processes equal to the plan: starts units, and replaces those that die or hang."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hpcrl.comm.messages import Beat
from hpcrl.config.schema import CoordinatorConfig
from hpcrl.errors import RunError
from hpcrl.launch.base import Awaited, Handle, Launcher
from hpcrl.placement import Plan, Unit
from hpcrl.processes import Clock, find, kill_tree
from hpcrl.store.logs import last_lines
from hpcrl.store.rundir import Owner

log = logging.getLogger(__name__)

_MAX_PAUSE = 5.0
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
    heard_at: float | None = None  # of any attempt
    unreachable: bool = False  # it worked lately, but its last attempt never spoke

    @property
    def is_live(self) -> bool:
        return self.handle is not None and not self.dying

    @property
    def is_awaited(self) -> bool:
        return self.handle is not None and self.handle.awaited

    @property
    def pause(self) -> float:
        """Seconds before the next attempt."""
        return _MAX_PAUSE if self.unreachable else min(self.fruitless - 1, _MAX_PAUSE)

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
        self,
        owner: Owner,
        launcher: Launcher,
        limits: CoordinatorConfig,
        dismiss: Callable[[bytes], None],
        beginning: Callable[[Watch], None],
    ) -> None:
        """`beginning` is called before each attempt of a unit."""
        self._beginning = beginning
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
        self.undisturbed, self._plan = not self.watches, plan
        earlier, self._wanted = self._wanted, {unit.name for unit in plan.units()}
        for unit in plan.units():
            self._watch(unit)
        for name, watch in self.watches.items():
            if name in earlier - self._wanted and watch.handle:
                self._kill(watch)
                self._launcher.release(watch.unit)

    def _watch(self, unit: Unit) -> Watch:
        watch = self.watches.setdefault(unit.name, Watch(unit))
        watch.unit = unit  # a collector that joined by hand may now have a place in the plan
        self._by_role |= dict.fromkeys(watch.names, watch)
        return watch

    def admit(self, peer: bytes, beat: Beat) -> Watch | None:
        """The sender's unit, unless it belongs to an attempt that is over."""
        name, watch = beat.process.name, self._by_role.get(beat.process.name)
        if not watch and beat.by_hand and beat.process.kind == "collector":
            watch = self._watch(self._plan.unit(name))
        if not watch:
            return None
        if beat.attempt > watch.attempt and (beat.by_hand or (watch.is_live and watch.is_awaited)):
            self._adopt(watch, beat)
        elif beat.attempt != watch.attempt or not watch.is_live or (watch.is_awaited and not watch.contacts):
            return None
        watch.contacts[beat.process.name] = Contact(peer, beat, self._clock.now())
        watch.heard_at = self._clock.now()
        if beat.fruitful:
            watch.fruitless = 0
        return watch

    def _adopt(self, watch: Watch, beat: Beat) -> None:
        """Makes an attempt that someone else started the unit's latest."""
        log.info("%s joins from %s.", watch.unit.name, beat.process.host)
        self.undisturbed &= watch.is_awaited and not watch.contacts
        if not (watch.is_live and watch.is_awaited):
            if watch.handle:
                self._kill(watch)
            watch.handle, watch.dying = Awaited(), False
        watch.contacts, watch.since = {}, self._clock.now()
        self._begin(watch, beat.attempt)

    def _begin(self, watch: Watch, attempt: int) -> None:
        self._beginning(watch)
        watch.attempt = attempt
        if watch.unit.kind in ("learner", "evaluator"):  # the others write nothing
            self._owner.fence.delegate(f"{watch.unit.name}.{attempt}")

    def knows(self, role: str) -> bool:
        return role in self._by_role and role in self._by_role[role].contacts

    def contacts(self) -> Iterator[Contact]:
        for watch in self.watches.values():
            yield from watch.contacts.values()

    def of_group(self, group: str) -> list[Watch]:
        return [watch for watch in self.watches.values() if watch.unit.group == group]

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
            elif watch.handle.hindrance:
                watch.since = now
            elif hang := self._hang(watch, now):
                # Silence is also how a preempted collector looks, and that is no fault of the run's.
                self.condemn(watch, hang, counts=not watch.is_awaited)

    def _hang(self, watch: Watch, now: float) -> str | None:
        hang, start = self._limits.hang_seconds, self._limits.start_seconds
        faults = []
        for name in watch.names:
            contact = watch.contacts.get(name)
            if contact is None or contact.beat.stuck_seconds is None:
                # Importing a large library can silence a process for long, so only the whole start is timed.
                if now - watch.since > start and (watch.contacts or not watch.is_awaited):
                    faults.append(
                        (1, f"{name} did not start within {start:g} s (coordinator.start_seconds).")
                    )
            elif now - contact.time > hang:
                faults.append((0, f"{name} was silent for {hang:g} s (coordinator.hang_seconds)."))
            elif contact.beat.stuck_seconds > hang:
                where = f"Its stack is in {self._owner.run.log(name)}"
                faults.append((2, f"{name} was stuck for {hang:g} s (coordinator.hang_seconds). {where}."))
        # A silent rank is why the others are stuck. While any rank works, the stuck ones only wait for it.
        is_fault = faults and (min(faults)[0] < 2 or len(faults) == len(watch.names))
        return min(faults)[1] if is_fault else None

    def condemn(self, watch: Watch, fault: str, *, counts: bool = True) -> None:
        log.warning(fault)
        watch.fault = fault
        # Slurm takes minutes to declare a node dead and requeue the job. Until then each start there fails.
        lately = (
            watch.heard_at is not None and self._clock.now() - watch.heard_at < self._limits.start_seconds
        )
        watch.unreachable = lately and not watch.contacts
        worked = any(contact.beat.fruitful for contact in watch.contacts.values())
        watch.fruitless += counts and not worked and not watch.unreachable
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
            if name in self._wanted and not watch.handle and now - watch.since >= watch.pause
        ]

    def start(self, watch: Watch) -> None:
        unit, limit = watch.unit, self._limits.max_fruitless_starts
        if watch.fruitless >= limit and unit.kind != "learner":  # a group's count outlives the coordinator
            raise RunError(
                f"{watch.fault}\nThat was its start number {limit} in a row without doing any work."
            )
        log.info("Starting %s on %s.", unit.name, ", ".join(unit.hosts) or "whichever node comes free")
        watch.handle = self._launcher.start(unit, self._owner.epoch, watch.attempt + 1)
        watch.since = self._clock.now()
        if not watch.is_awaited:
            self._begin(watch, watch.attempt + 1)

    def awaited(self) -> list[Watch]:
        """Units that someone else has yet to start."""
        return [
            watch
            for watch in self.watches.values()
            if watch.is_live and watch.is_awaited and not watch.contacts
        ]

    def hindered(self) -> list[str]:
        """Why units have yet to be started by the platform."""
        return [
            f"{name}: {watch.handle.hindrance}"
            for name, watch in self.watches.items()
            if watch.is_live and watch.handle and watch.handle.hindrance and not watch.contacts
        ]

    def handles(self) -> list[Handle]:
        """Of all that must be gone before the coordinator is."""
        return [watch.handle for watch in self.watches.values() if watch.handle and not watch.is_awaited]
