"""Holds a collector's connection to the ranks, which receives leases and weights and sends unrolls."""

from collections.abc import Sequence

from hpcrl.comm.messages import (
    Delivery,
    Goodbye,
    Hello,
    Lease,
    Snapshot,
    WantSnapshot,
    WantWeights,
    Weights,
    pack,
)
from hpcrl.comm.transport import ClientTransport
from hpcrl.core.clock import Clock
from hpcrl.core.retry import Retry
from hpcrl.runtime.collector.collector import Collector
from hpcrl.runtime.coordinator_client import AttemptOver, CoordinatorClient

_HELLO_SECONDS = 2.0
_EVENT_SECONDS = 0.5


class LearnerClient:
    """A collector's client for one attempt of a learner group."""

    def __init__(
        self,
        collector: Collector,
        coordinator: CoordinatorClient,
        ranks: ClientTransport,
        clock: Clock,
        attempt: int,
        patience: float,
    ) -> None:
        """`patience` is the number of seconds after which an unanswered request for weights is repeated."""
        self._collector = collector
        self._coordinator = coordinator
        self._ranks = ranks
        self._attempt = attempt
        self._clock = clock
        self._hellos: dict[int, Retry] = {}  # by home rank
        self._resends, self._events = Retry(patience, clock), Retry(_EVENT_SECONDS, clock)
        self._leases: dict[int, tuple[int, Lease]] = {}  # number -> rank, lease
        self._snapshot: Snapshot | None = None
        self._turn = 0  # the number of leases filled; a deterministic run fills them in this order
        collector.fetch = self._fetch

    def step(self) -> None:
        """Fills one lease, or waits briefly for a lease, weights or orders."""
        self._listen(0)
        orders = self._coordinator.orders
        self._move_to(range(len(self._ranks)) if orders.homes is None else orders.homes)
        busy = {rank for rank, _ in self._leases.values()}
        for rank, hellos in self._hellos.items():
            if rank not in busy and hellos.is_due():
                self._ranks.send(rank, Hello(self._collector.index))
        due = [
            number
            for number, (_, lease) in self._leases.items()
            if not orders.in_order or (lease.turn or 0) <= self._turn
        ]
        if not due:
            self._listen(0.1)
            return
        rank, lease = self._leases[min(due)]
        if self._collector.needs_weights(lease):
            if self._resends.is_due():
                self._ranks.send(rank, WantWeights(lease.version if orders.in_order else None))
            self._listen(0.1)
        else:
            self._deliver(rank, lease)

    def _move_to(self, homes: Sequence[int]) -> None:
        """Makes these the home ranks, and leaves any others."""
        for rank in self._hellos.keys() - set(homes):
            self._ranks.send(rank, Goodbye(self._collector.index))
            self._ranks.disconnect(rank)
            self._leases = {number: held for number, held in self._leases.items() if held[0] != rank}
            self._resends.reset()
        self._hellos = {rank: self._hellos.get(rank) or Retry(_HELLO_SECONDS, self._clock) for rank in homes}

    def _deliver(self, rank: int, lease: Lease) -> None:
        unrolls, stats = self._collector.fill(lease)
        self._ranks.send(
            rank, Delivery(self._collector.index, lease.number, pack(unrolls.to_arrays()), stats)
        )
        del self._leases[lease.number]
        self._turn += 1
        self._hellos[rank].postpone()
        self._coordinator.made_progress = True
        for event in self._collector.take_events() if self._events.is_due() else ():
            self._coordinator.tell(event)

    def _fetch(self, name: str) -> bytes:
        """Returns stored weights by name. Collectors ask different ranks, which spreads the reading."""
        self._resends.reset()
        homes = list(self._hellos) or [self._collector.index % len(self._ranks)]
        while not (self._snapshot and self._snapshot.name == name):
            if not self._coordinator.serves(self._attempt):
                raise AttemptOver
            if self._resends.is_due():
                self._ranks.send(homes[self._collector.index % len(homes)], WantSnapshot(name))
            self._listen(0.1)
        data, self._snapshot = self._snapshot.data, None
        return data

    def _listen(self, timeout: float) -> None:
        self._coordinator.keep_alive()
        for rank, message in self._ranks.receive(timeout):
            if isinstance(message, Lease):
                self._leases[message.number] = rank, message
                continue
            self._resends.reset()
            if isinstance(message, Snapshot):
                self._snapshot = message
            elif isinstance(message, Weights):
                self._collector.load(message)
