"""Holds a learner rank's server, which sends weights and leases to collectors and receives their unrolls."""

import logging
import threading
from collections.abc import Callable

from hpcrl.comm import messages
from hpcrl.comm.sockets import Server
from hpcrl.core.clock import AwakeClock
from hpcrl.replay import PackedUnrolls
from hpcrl.runtime.coordinator_client import CoordinatorClient
from hpcrl.runtime.learner.lease_table import LeaseTable

log = logging.getLogger(__name__)


class RankServer:
    """The `Source` whose unrolls come from collectors.

    A background thread serves them, so that they keep working during updates and collectives.
    """

    needs_weights = True

    def __init__(
        self,
        server: Server,
        leases: LeaseTable,
        coordinator: CoordinatorClient,
        snapshot: Callable[[str], bytes],
    ) -> None:
        """`snapshot` reads stored weights by name."""
        self._server, self._leases, self._coordinator, self._snapshot = server, leases, coordinator, snapshot
        self._changed, self._clock = threading.Condition(), AwakeClock()
        self._peers: dict[int, bytes] = {}
        self._error: Exception | None = None
        threading.Thread(target=self._serve, name="rank server", daemon=True).start()

    def request(self, weights: messages.Weights, env_steps: int) -> None:
        with self._changed:
            self._leases.request(weights, env_steps)
        self._server.wake()

    def wait(self, timeout: float) -> bool:
        if self._error:
            raise self._error
        with self._changed:
            return self._changed.wait_for(self._leases.is_ready, timeout)

    def take(self) -> tuple[PackedUnrolls, messages.Stats]:
        with self._changed:
            parts, stats = self._leases.take()
        return PackedUnrolls.join(parts), stats

    def close(self) -> None:
        """Does nothing, as the server lasts as long as its process."""

    def _serve(self) -> None:
        try:
            while True:
                received = list(self._server.receive(0.25))
                with self._changed:
                    self._leases.in_order &= self._coordinator.orders.in_order
                    for peer, message in received:
                        self._on_message(peer, message)
                    grants = list(self._leases.grants(self._clock()))
                    if received and self._leases.is_ready():
                        self._changed.notify()
                for collector, lease in grants:
                    self._server.send(self._peers[collector], lease)
                for peer, message in received:  # outside the lock, as it may read a file
                    if isinstance(message, messages.WantSnapshot) and "/" not in message.name:
                        self._server.send(peer, messages.Snapshot(message.name, self._snapshot(message.name)))
        except Exception as error:
            self._error = error

    def _on_message(self, peer: bytes, message: messages.Message) -> None:
        match message:
            case messages.Hello(collector):
                self._leases.greet(collector, is_new=self._peers.get(collector) != peer)
                self._peers[collector] = peer
            case messages.Goodbye(collector) if self._peers.get(collector) == peer:
                self._leases.forget(collector)
            case messages.WantWeights(version) if self._leases.has_weights:
                self._server.send(peer, self._leases.weights(version))
            case messages.Delivery(collector=collector, lease=number):
                try:
                    unrolls = PackedUnrolls.from_arrays(messages.unpack(message.unrolls))
                except (KeyError, ValueError, TypeError) as error:
                    log.warning("Dropped a malformed delivery from collector-%d: %r", collector, error)
                    return
                self._peers.setdefault(collector, peer)
                self._leases.deliver(collector, number, unrolls, self._clock(), messages.Stats(message.stats))
