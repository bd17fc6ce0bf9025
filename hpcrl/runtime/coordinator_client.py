"""Holds a role's connection to its coordinator, which sends heartbeats and events and receives orders."""

import faulthandler
import logging
import socket
import threading
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from hpcrl.comm.messages import Ack, Event, Heartbeat, Message, Orders, Stacks
from hpcrl.comm.sockets import MAX_CONTROL_BYTES, Clients, Keys
from hpcrl.config.schema import CoordinatorConfig
from hpcrl.core.clock import AwakeClock
from hpcrl.core.processes import exit_with_children, find, this_process
from hpcrl.core.retry import Retry
from hpcrl.placement import Slot
from hpcrl.runtime.stack_report import own_stacks
from hpcrl.store.rundir import Start

log = logging.getLogger(__name__)

# An attended role was started by hand in a terminal. It may sit at a breakpoint, so it never counts as stuck.
StartMode = Literal["launched", "by-hand", "attended"]

_FIRST_CONTACT_SECONDS = 60.0
_NO_ANSWER = "never answered. If it is alive, set cluster.interface or cluster.port_range"
_LEAVING_SECONDS = 1.0  # for a dismissed role to close its envs or finalise MPI
_MAX_EVENTS = 32  # in one heartbeat, which keeps it below the limit on a message


class AttemptOver(Exception):
    """The learner attempt that a role was waiting on has ended, or the role has been dismissed."""


class CoordinatorClient:
    """A role's side of the coordinator protocol, without a transport.

    One thread besides the role's main thread may call `heartbeat` and `receive` to carry the messages.
    """

    def __init__(self, slot: Slot, attempt: int, flush: Callable[[], object]) -> None:
        """`flush` is called when a heartbeat should go out now."""
        self.orders = Orders()
        self.signs_of_life = 0  # the number of calls of `keep_alive`
        self.made_progress = False  # the role sets it once it has done some of its work
        # Says whether the main thread is in long work that cannot call `keep_alive`, such as compiling. That
        # work gets coordinator.start_seconds.
        self.is_busy: Callable[[], bool] = lambda: False
        self._flush = flush
        self._identity = Heartbeat(process=this_process(slot.name, slot.kind), attempt=attempt)
        self._unacknowledged: list[Event] = []
        self._acknowledged = 0
        self._news, self._has_orders = threading.Event(), threading.Event()

    def announce(self, address: str, port: int) -> None:
        """Tells the coordinator where this role listens."""
        process = replace(self._identity.process, port=port)
        self._identity = replace(self._identity, process=process, address=address)
        self._flush()

    def tell(self, event: Event) -> None:
        """Queues an event. The coordinator handles each once and in order, even across a reconnection."""
        self._unacknowledged.append(event)
        self._flush()

    def heartbeat(self, stuck_seconds: float | None = 0.0) -> Heartbeat:
        """Returns the next heartbeat, which carries the oldest events that are not yet acknowledged."""
        return replace(
            self._identity,
            stuck_seconds=stuck_seconds,
            first_event=self._acknowledged,
            events=self._unacknowledged[:_MAX_EVENTS],
            made_progress=self.made_progress,
        )

    def receive(self, message: Message) -> None:
        if isinstance(message, Ack) and message.events > self._acknowledged:
            del self._unacknowledged[: message.events - self._acknowledged]
            self._acknowledged = message.events
        elif isinstance(message, Orders):
            if message.stack_requests > self.orders.stack_requests and self._has_orders.is_set():
                self.tell(Stacks(own_stacks()))
            if message != self.orders:
                self.orders = message
                self._news.set()
            self._has_orders.set()

    def keep_alive(self) -> None:
        """Shows that the main thread is not stuck.

        The first call ends startup, so that coordinator.hang_seconds applies in place of start_seconds.
        """
        self.signs_of_life += 1

    def serves(self, attempt: int) -> bool:
        """Returns whether the role should still work for this attempt of the learner group."""
        return self.orders.attempt == attempt and not self.orders.dismissed

    def await_orders(self) -> Orders:
        self._has_orders.wait()
        return self.orders

    def idle(self, seconds: float = 0.25) -> None:
        """Calls `keep_alive`, and waits until the orders change or `seconds` have passed."""
        self.keep_alive()
        self._news.wait(seconds)
        self._news.clear()

    def await_dismissal(self) -> None:
        while not self.orders.dismissed:
            self.idle()


def _dump_stacks_before(seconds: float) -> None:
    """Logs the stacks shortly before a limit passes. It works even if the GIL is never released."""
    faulthandler.dump_traceback_later(min(0.9 * seconds, 1e8))  # a longer time overflows


class SocketCoordinatorClient(CoordinatorClient):
    """A `CoordinatorClient` that sends heartbeats over a socket from a background thread.

    That thread ends the process when the role is dismissed or the coordinator is gone.
    """

    def __init__(
        self, slot: Slot, attempt: int, start: Start, keys: Keys, limits: CoordinatorConfig, mode: StartMode
    ) -> None:
        self._wake_reader, writer = socket.socketpair()
        self._wake_reader.setblocking(False)
        super().__init__(slot, attempt, lambda: writer.send(b"!"))
        self._identity = replace(self._identity, by_hand=mode != "launched")
        self._start, self._limits, self._mode = start, limits, mode
        self._client = Clients([start.address], keys, MAX_CONTROL_BYTES)
        self._client.wake_on(self._wake_reader)
        self._can_see_coordinator = find(start.coordinator) is not None
        threading.Thread(target=self._run, name="heartbeat", daemon=True).start()

    def _run(self) -> None:
        try:
            self._exchange()
        finally:
            faulthandler.cancel_dump_traceback_later()
            if self.orders.dismissed:
                threading.Event().wait(_LEAVING_SECONDS)
            exit_with_children(0 if self.orders.dismissed else 1)

    def _exchange(self) -> None:
        """Sends heartbeats and receives orders until the role is dismissed or the coordinator is gone."""
        hang, clock = self._limits.hang_seconds, AwakeClock()
        heartbeats, give_up = Retry(min(max(hang / 20, 0.25), 5.0), clock), _FIRST_CONTACT_SECONDS
        signs, alive_at, signed_at, told_progress = 0, 0.0, 0.0, False
        _dump_stacks_before(self._limits.start_seconds)
        while not self.orders.dismissed:
            now = clock()
            if self.signs_of_life != signs or self._mode == "attended":
                signs, signed_at = self.signs_of_life, now
            if signed_at == now or (
                signs and self.is_busy() and now - signed_at < self._limits.start_seconds
            ):
                alive_at = now
                _dump_stacks_before(hang)
            if self._was_woken() or heartbeats.is_due() or self.made_progress != told_progress:
                told_progress = self.made_progress
                self._client.send(0, self.heartbeat(now - alive_at if signs else None))
            for _, message in self._client.receive(0.25):
                self.receive(message)
                give_up = clock() + 2 * hang
                if isinstance(message, Ack) and self._unacknowledged:  # more events are waiting
                    heartbeats.reset()
            if now > give_up or (self._can_see_coordinator and not find(self._start.coordinator)):
                hint = "is gone" if self._has_orders.is_set() else _NO_ANSWER
                log.error("Exiting, because the coordinator at %s %s.", self._start.address, hint)
                return

    def _was_woken(self) -> bool:
        try:
            return bool(self._wake_reader.recv(4096))
        except BlockingIOError:
            return False
