"""A role's line to its coordinator."""

import faulthandler
import logging
import queue
import socket
import threading
from collections.abc import Callable
from typing import Literal

from hpcrl.comm.messages import Beat, Event, Orders, Stacks
from hpcrl.comm.sockets import MAX_CONTROL_BYTES, Clients, Keys
from hpcrl.config.schema import CoordinatorConfig
from hpcrl.processes import Clock, exit_with_children, find, this_process
from hpcrl.roles.stacks import own_stacks
from hpcrl.store.rundir import Start

log = logging.getLogger(__name__)

Manner = Literal["launched", "by-hand", "attended"]  # an attended role may rest at a breakpoint

_FIRST_CONTACT_SECONDS = 60.0
_NO_ANSWER = "never answered. If it is alive, set cluster.interface or cluster.port_range"
_LEAVING_SECONDS = 1.0  # for a dismissed role to close its envs or finalise MPI


class AttemptOver(Exception):
    """What a role was waiting for will not come: the learners have started again, or it is dismissed."""


class Link:
    """What a role's main thread sees of the coordinator. In a serial run, that is a function call away."""

    def __init__(self, deliver: Callable[[Event], None]) -> None:
        self.tell = deliver
        self.orders = Orders()
        self.pulses = 0
        self.fruitful = False  # set once the role has done some of its work
        self._news = threading.Event()
        self._briefed = threading.Event()

    def pulse(self) -> None:
        """Shows that the main thread is not stuck. The first call ends the role's start."""
        self.pulses += 1

    def obey(self, orders: Orders) -> None:
        if orders != self.orders:
            self.orders = orders
            self._news.set()
        self._briefed.set()

    def await_orders(self) -> None:
        self._briefed.wait()

    def idle(self, seconds: float = 0.25) -> None:
        """Waits, but not past new orders."""
        self.pulse()
        self._news.wait(seconds)
        self._news.clear()

    def await_dismissal(self) -> None:
        while not self.orders.dismissed:
            self.idle()


class SocketLink(Link):
    """Sends heartbeats from a thread, and ends the process when dismissed or without a coordinator."""

    def __init__(
        self,
        start: Start,
        keys: Keys,
        limits: CoordinatorConfig,
        *,
        name: str,
        kind: str,
        attempt: int,
        manner: Manner = "launched",
    ) -> None:
        super().__init__(self._post)
        self._start = start
        self._limits = limits
        self._attempt = attempt
        self._manner = manner
        self._process = this_process(name, kind)
        self._address: str | None = None
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._bell, self._ringer = socket.socketpair()
        self._bell.setblocking(False)
        self._client = Clients([start.address], keys, MAX_CONTROL_BYTES)
        self._client.wake_on(self._bell)
        self._can_see_coordinator = find(start.coordinator) is not None
        threading.Thread(target=self._run, name="link", daemon=True).start()

    def announce(self, address: str, port: int) -> None:
        self._process, self._address = this_process(self._process.name, self._process.kind, port), address
        self._ringer.send(b"!")

    def _post(self, event: Event) -> None:
        self._events.put(event)
        self._ringer.send(b"!")

    def _run(self) -> None:
        try:
            self._converse()
        finally:
            faulthandler.cancel_dump_traceback_later()
            if self.orders.dismissed:
                threading.Event().wait(_LEAVING_SECONDS)
            exit_with_children(0 if self.orders.dismissed else 1)

    def _converse(self) -> None:
        hang, clock = self._limits.hang_seconds, Clock()
        interval = min(max(hang / 20, 0.25), 5.0)
        give_up, next_beat = _FIRST_CONTACT_SECONDS, 0.0
        pulses, pulsed_at, told_fruitful = 0, 0.0, False
        faulthandler.dump_traceback_later(0.9 * self._limits.start_seconds)
        while not self.orders.dismissed:
            now = clock.now()
            if self.pulses != pulses or self._manner == "attended":
                pulses, pulsed_at = self.pulses, now
                faulthandler.dump_traceback_later(0.9 * hang)  # it works even if the GIL is never released
            if self._was_rung() or now >= next_beat or self.fruitful != told_fruitful:
                told_fruitful, next_beat = self.fruitful, now + interval
                self._beat(now - pulsed_at if pulses else None)
            for _, orders in self._client.receive(0.25):
                if isinstance(orders, Orders):
                    if orders.surveys > self.orders.surveys and self._briefed.is_set():
                        self.tell(Stacks(own_stacks()))
                    self.obey(orders)
                    give_up = clock.now() + 2 * hang
            if now > give_up or (self._can_see_coordinator and not find(self._start.coordinator)):
                hint = "is gone" if self._briefed.is_set() else _NO_ANSWER
                log.error("Exiting, because the coordinator at %s %s.", self._start.address, hint)
                return

    def _was_rung(self) -> bool:
        try:
            return bool(self._bell.recv(4096))
        except BlockingIOError:
            return False

    def _beat(self, stuck_seconds: float | None) -> None:
        beat = Beat(
            process=self._process,
            attempt=self._attempt,
            address=self._address,
            stuck_seconds=stuck_seconds,
            by_hand=self._manner != "launched",
            fruitful=self.fruitful,
            events=[self._events.get() for _ in range(self._events.qsize())],
        )
        self._client.send(0, beat)
