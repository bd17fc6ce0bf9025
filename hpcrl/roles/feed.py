"""A learner rank's side of the data path: weights and leases go out, unrolls come in."""

import logging
import threading
from collections.abc import Callable
from typing import Protocol

from hpcrl.comm.messages import (
    Candidate,
    Delivery,
    Hello,
    Message,
    Snapshot,
    Tally,
    WantCandidate,
    WantSnapshot,
    WantWeights,
    Weights,
    unpack,
)
from hpcrl.comm.sockets import Server
from hpcrl.processes import Clock
from hpcrl.replay import Unrolls
from hpcrl.roles.ledger import Ledger
from hpcrl.roles.link import Link

log = logging.getLogger(__name__)


class Feed(Protocol):
    def advance(self, weights: Weights, env_steps: int) -> None:
        """Called before each iteration."""

    def serve(self, tenure: int) -> None:
        """Names the league's player that the data is for."""

    def wait(self, timeout: float) -> bool:
        """Whether the next iteration's unrolls are all here."""

    def take(self) -> tuple[list[Unrolls], Tally]: ...

    def offer(self, candidate: Candidate) -> None:
        """Hands weights to the evaluator, in place of any that it has not fetched."""


class SocketFeed:
    """Serves collectors from a thread, so that they are served during updates and collectives."""

    def __init__(self, server: Server, ledger: Ledger, link: Link, snapshot: Callable[[str], bytes]) -> None:
        self._snapshot = snapshot
        self._server = server
        self._ledger = ledger
        self._link = link
        self._changed = threading.Condition()
        self._clock = Clock()
        self._peers: dict[int, bytes] = {}
        self._candidate: Candidate | None = None
        self._evaluator: tuple[bytes, int] | None = None  # who waits for a candidate, and after which step
        self._error: Exception | None = None
        threading.Thread(target=self._serve, name="feed", daemon=True).start()

    def advance(self, weights: Weights, env_steps: int) -> None:
        with self._changed:
            self._ledger.advance(weights, env_steps)
        self._server.wake()

    def serve(self, tenure: int) -> None:
        with self._changed:
            self._ledger.serve(tenure)

    def wait(self, timeout: float) -> bool:
        if self._error:
            raise self._error
        with self._changed:
            return self._changed.wait_for(self._ledger.is_ready, timeout)

    def take(self) -> tuple[list[Unrolls], Tally]:
        with self._changed:
            return self._ledger.take()

    def offer(self, candidate: Candidate) -> None:
        self._candidate = candidate
        self._server.wake()

    def _serve(self) -> None:
        try:
            while True:
                messages = list(self._server.receive(0.25))
                with self._changed:
                    self._ledger.in_order &= self._link.orders.in_order
                    for peer, message in messages:
                        self._hear(peer, message)
                    grants = list(self._ledger.grants(self._clock.now()))
                    if messages and self._ledger.is_ready():
                        self._changed.notify()
                for collector, lease in grants:
                    self._server.send(self._peers[collector], lease)
                for peer, message in messages:  # outside the lock, as it may read a file
                    if isinstance(message, WantSnapshot) and "/" not in message.name:
                        self._server.send(peer, Snapshot(message.name, self._snapshot(message.name)))
                self._serve_evaluator()
        except Exception as error:
            self._error = error

    def _hear(self, peer: bytes, message: Message) -> None:
        match message:
            case Hello(collector):
                self._ledger.greet(collector, is_new=self._peers.get(collector) != peer)
                self._peers[collector] = peer
            case WantWeights(version) if self._ledger.has_weights:
                self._server.send(peer, self._ledger.weights(version))
            case WantCandidate(after_steps):
                self._evaluator = peer, after_steps
            case Delivery(collector=collector, lease=number):
                try:
                    unrolls = Unrolls.from_arrays(unpack(message.unrolls))
                except (KeyError, ValueError, TypeError) as error:
                    log.warning("Dropped a malformed delivery from collector-%d: %r", collector, error)
                    return
                self._peers.setdefault(collector, peer)
                if self._ledger.deliver(collector, number, unrolls, self._clock.now()):
                    self._ledger.tally.merge(message.tally)

    def _serve_evaluator(self) -> None:
        candidate = self._candidate
        if self._evaluator and candidate and candidate.progress.env_steps > self._evaluator[1]:
            self._server.send(self._evaluator[0], candidate)
            self._evaluator = None
