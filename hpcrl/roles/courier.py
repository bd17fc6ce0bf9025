"""A collector's side of the data path: leases, weights and snapshots come in, and unrolls go out."""

import time

from hpcrl.comm.messages import Delivery, Hello, Lease, Snapshot, WantSnapshot, WantWeights, Weights, pack
from hpcrl.comm.sockets import Clients
from hpcrl.roles.collector import Collector
from hpcrl.roles.link import AttemptOver, Link

_HELLO_SECONDS = 2.0
_RESULTS_SECONDS = 0.5


class Courier:
    """A collector's dealings with one attempt of a learner group."""

    def __init__(
        self, collector: Collector, index: int, ranks: Clients, link: Link, attempt: int, patience: float
    ) -> None:
        self._collector = collector
        self._index = index
        self._ranks = ranks
        self._link = link
        self._patience = patience  # seconds before it asks for weights again
        self._leases: dict[int, tuple[int, Lease]] = {}  # number -> rank, lease
        self._next_hello = [0.0] * len(ranks)
        self._ask_again = 0.0
        self._turn = 0
        self._attempt = attempt
        self._snapshot: Snapshot | None = None
        self._tell_at = 0.0
        collector.fetch = self._fetch

    def work(self) -> None:
        """Does one thing, or waits briefly for something to do."""
        self._link.pulse()
        self._listen(0)
        self._greet()
        in_order = self._link.orders.in_order
        due = [
            (rank, lease)
            for _, (rank, lease) in sorted(self._leases.items())
            if not in_order or (lease.turn or 0) <= self._turn
        ]
        if not due:
            self._listen(0.1)
            return
        rank, lease = due[0]
        if lease.tenure and not self._is_cast_for(lease):
            return
        if self._collector.needs_weights(lease):
            if time.monotonic() >= self._ask_again:
                self._ranks.send(rank, WantWeights(lease.version if in_order else None))
                self._ask_again = time.monotonic() + self._patience
            self._listen(0.1)
            return
        unrolls, tally = self._collector.fill(lease)
        packed = pack(unrolls.to_arrays())
        self._ranks.send(
            rank, Delivery(collector=self._index, lease=lease.number, unrolls=packed, tally=tally)
        )
        del self._leases[lease.number]
        self._turn += 1
        self._next_hello[rank] = time.monotonic() + _HELLO_SECONDS
        self._link.fruitful = True
        if time.monotonic() >= self._tell_at and (played := self._collector.played()):
            self._link.tell(played)
            self._tell_at = time.monotonic() + _RESULTS_SECONDS

    def _is_cast_for(self, lease: Lease) -> bool:
        """In a league: whether the coordinator's lineup and the rank's lease are of the same player."""
        lineup = self._link.orders.lineup
        if lineup and lineup.tenure == lease.tenure:
            self._collector.follow(lineup)
            return True
        if lineup and lineup.tenure > lease.tenure:  # the rank has withdrawn it, or soon will
            del self._leases[lease.number]
        else:
            self._listen(0.02)
        return False

    def _fetch(self, name: str) -> bytes:
        """Each collector asks its own rank, so reading the pool scales with the ranks."""
        ask_at = 0.0
        while not (self._snapshot and self._snapshot.name == name):
            if self._link.orders.attempt != self._attempt or self._link.orders.dismissed:
                raise AttemptOver
            if time.monotonic() >= ask_at:
                self._ranks.send(self._index % len(self._ranks), WantSnapshot(name))
                ask_at = time.monotonic() + self._patience
            self._link.pulse()
            self._listen(0.1)
        data, self._snapshot = self._snapshot.data, None
        return data

    def _greet(self) -> None:
        busy, now = {rank for rank, _ in self._leases.values()}, time.monotonic()
        for rank, due in enumerate(self._next_hello):
            if now >= due and rank not in busy:
                self._ranks.send(rank, Hello(self._index))
                self._next_hello[rank] = now + _HELLO_SECONDS

    def _listen(self, timeout: float) -> None:
        for rank, message in self._ranks.receive(timeout):
            if isinstance(message, Lease):
                self._leases[message.number] = rank, message
            elif isinstance(message, Snapshot):
                self._snapshot = message
            elif isinstance(message, Weights):
                self._collector.load(message)
                self._ask_again = 0.0
